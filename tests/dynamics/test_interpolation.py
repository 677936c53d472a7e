"""Interpolated sweeps against closed forms, and against the same sweeps stepped at every point."""

import re

import numpy as np
import pytest
import xarray
from campaign import fine_trial
from scipy.linalg import expm

import gpuflow
from gpuflow.dynamics.interpolation.costs import NodeStepper

pytestmark = pytest.mark.usefixtures("eager_interpolation")

SX, SZ = np.array([[0, 1], [1, 0]]), np.diag([1, -1])
X = {"start": 0, "stop": 1, "num": 401}
ROTATING = "sz/2 + g*(cos(omega*t)*sx + sin(omega*t)*sy)/2"
PLANE = {"a": {"start": 0.1, "stop": 0.5, "num": 40}, "x": {"start": 0.2, "stop": 0.6, "num": 45}}
SPIN = {
    "parameters": {"omega": "3 + a"},
    "hamiltonian": "jz(1) + 0.3*jz(1)^2 + x*cos(omega*t)*jx(1)",
}
ALL_SAVED = ["modes", "propagator", "micromotion", "average_energy", "transition_probability"]


def counts(result):
    """The points that were stepped and interpolated, as the store's `solvers` has them."""
    found = re.search(r"([\d,]+) points stepped, ([\d,]+) interpolated", " ".join(result.solvers))
    return (
        tuple(int(x.replace(",", "")) for x in found.groups()) if found else (result.status.size, 0)
    )


def rotating(solve, g, axis=X, **keys):
    parameters = {"omega": 0.8, "g": g}
    return solve(
        parameters=parameters, sweep={"x": axis}, hamiltonian=ROTATING, save="propagator", **keys
    )


def assert_rotating(result, couplings):
    """In the rotating frame H is constant, and one turn of the frame is -1."""
    assert ((result.status == 1) == np.isfinite(couplings)).all()
    good = result.isel(x=np.isfinite(couplings))
    generators = 0.1 * SZ + couplings[np.isfinite(couplings), None, None] * SX / 2
    exact = -expm(-2j * np.pi / 0.8 * generators)
    assert (np.linalg.norm(good.propagator.values - exact, 2, axis=(1, 2)) <= good.error).all()


@pytest.mark.parametrize(
    ("text", "g", "least"),
    [
        ("2*x", lambda x: 2 * x, 401),
        ("0.1 + abs(x - 0.377)", lambda x: 0.1 + abs(x - 0.377), 250),
        ("x + 1e-7*abs(x - 0.377)", lambda x: x + 1e-7 * abs(x - 0.377), 250),
        ("x + 0.05*exp(-((x - 0.4125)/1e-4)^2)", lambda x: x + 0.05 * np.exp(-(((x - 0.4125) / 1e-4) ** 2)), 390),
        ("x + 1e-8*exp(-((x - 0.4125)/1e-4)^2)", lambda x: x + 1e-8 * np.exp(-(((x - 0.4125) / 1e-4) ** 2)), 390),
        ("x + 1e-6*sin(900*x)", lambda x: x + 1e-6 * np.sin(900 * x), 0),
        ("x + 0.001/(x - 0.25)", lambda x: x + 0.001 / (x - 0.25), 150),
        ("x + (x - 0.375)/(x - 0.375)", lambda x: x + (x - 0.375) / (x - 0.375), 250),
    ],
)  # fmt: skip
def test_error_covers_every_point_whatever_the_coefficients_do(solve, text, g, least):
    result = rotating(solve, text)
    with np.errstate(all="ignore"):
        assert_rotating(result, g(result.x.values))
    assert counts(result)[1] >= least


@pytest.mark.parametrize(
    "axis",
    [
        {"start": 1, "stop": -1, "num": 300},
        {"start": 1e-3, "stop": 1, "num": 300, "scale": "log"},
        {"start": -1, "stop": -1e-2, "num": 300, "scale": "log"},
        np.random.default_rng(0).random(300),
    ],
    ids=["falling", "logarithmic", "negative logarithmic", "listed in no order"],
)
def test_any_axis_serves(solve, axis):
    result = rotating(solve, "x", axis)
    assert_rotating(result, result.x.values)
    assert counts(result)[1] == 300


@pytest.mark.parametrize("tolerance", [1e-3, 1e-10, 1e-12])
def test_any_tolerance_is_met(solve, tolerance):
    result = rotating(solve, "x/2", tolerance=tolerance)
    assert_rotating(result, result.x.values / 2)
    assert result.error.max() <= tolerance


def assert_same_as_stepped(solve, least_share=1.0, **keys):
    found, stepped = solve(**keys), solve(**keys, interpolate=False)
    assert counts(stepped)[1] == 0
    assert counts(found)[1] >= least_share * found.status.size
    assert (found.status == stepped.status).all()
    # Each is within the tolerance. No gap here is below 0.01, by which a mode's error is divided.
    xarray.testing.assert_allclose(
        found.drop_vars("error"), stepped.drop_vars("error"), rtol=2e-6, atol=2e-6
    )
    name = "quasienergy" if "quasienergy" in found else "multiplier"
    xarray.testing.assert_allclose(found[name], stepped[name], rtol=2e-7, atol=2e-8)


MATHIEU = "[[0, 1], [0, 0]] - (0.3 + a + x*cos(2*t))*[[0, 0], [1, 0]]"
KEYS = {
    "every result": SPIN | {"save": ALL_SAVED, "times": 3, "track": "x", "expect": {"z": "jz(1)"}, "average": {"z2": "jz(1)^2"}},
    "tracked along the first axis": SPIN | {"track": "a"},
    "averages that break the mirror": SPIN | {"save": "average_energy", "average": {"y": "jy(1)*sin(omega*t)", "up": "a*(jx(1) + 1j*jy(1))*exp(1j*omega*t)"}},
    "a phase in the drive": SPIN | {"hamiltonian": "jz(1) + 0.3*jz(1)^2 + cos(omega*t)*jx(1)/3 + sin(2*omega*t + x)*jy(1)/4", "save": ALL_SAVED, "times": 2},
    "a drive that is not band-limited": SPIN | {"hamiltonian": "jz(1) + exp(x*cos(omega*t))*jx(1)/3"},
    "a kink in time": SPIN | {"hamiltonian": "jz(1) + x*abs(cos(omega*t/2))*jx(1)"},
    "matrices that vary": SPIN | {"hamiltonian": "jz(1) + cos(omega*t)*exp(x*jx(1))/4"},
    "steps": {"steps": [{"hamiltonian": "sz + x*t*sx", "duration": "0.5 + a"}, {"kick": "x*sy"}], "save": ["average_energy", "propagator"], "average": {"z": "sz"}},
    "a sector": {"parameters": {"omega": 9}, "hamiltonian": "(1 + a)*chain(2, sz, sz) + (0.5 + x*cos(omega*t))*chain(2, sx)", "sector": [{"operator": "kron(sx, sx)", "value": 1}], "save": ALL_SAVED, "times": 2},
    "collapse": SPIN | {"hamiltonian": "sz/2 + x*cos(omega*t)*sx", "collapse": ["a*sm"], "expect": {"y": "sy"}, "average": {"z": "sz", "up": "x*sp*exp(1j*omega*t)"}},
    "collapse with steps": {"steps": [{"hamiltonian": "sz + x*abs(t - 0.3)*sx", "duration": 1}, {"kick": "a*sy"}, {"hamiltonian": "sx + cos(9*t)*sz", "duration": "x"}], "collapse": ["0.7*sm"], "average": {"z": "sz*t"}},
    "generator": {"parameters": {"omega": 2}, "generator": MATHIEU, "save": "propagator"},
    "generator in odd units": {"parameters": {"omega": 2}, "generator": "1e-2*[[0, 1], [0, 0]] - 1e2*(2.2 + a + x*cos(2*t))*[[0, 0], [1, 0]]"},
}  # fmt: skip


@pytest.mark.parametrize("name", KEYS)
def test_results_are_those_of_stepping(solve, name):
    assert_same_as_stepped(solve, 0.9, sweep=PLANE, **KEYS[name])


BUMP = "exp(-((x - 0.4125)/1e-4)^2)"


@pytest.mark.parametrize(
    "keys",
    [
        {"hamiltonian": f"sz + x*cos(3*t + {BUMP})*sx + sin(3*t)*sy"},
        {"hamiltonian": "sz + x*sx + 1e3*exp(-((t - 1)/1e-4)^2 - ((x - 0.4125)/1e-4)^2)*sy"},
        {"hamiltonian": f"sz + x*cos(3*t)*exp({BUMP}*sx)"},
        {"hamiltonian": f"sz + x*cos(3*t)*sx + {BUMP}*sin({BUMP}*cos(3*t))*sy"},
        {"hamiltonian": "sz + x*cos(3*t)*sx", "average": {"z": f"(1 + {BUMP})*sz"}},
        {"hamiltonian": "sz + x*cos(3*t)*sx", "collapse": [f"(0.5 + {BUMP})*sm"]},
        {"generator": f"1e9*[[0, 1], [0, 0]] - 1e-9*(1 + x*cos(3*t) + {BUMP})*[[0, 0], [1, 0]]"},
        {"parameters": {}, "steps": [{"hamiltonian": "sz + x*t*sx", "duration": f"1 + {BUMP}/9"}]},
    ],
    ids=[
        "phase",
        "pulse",
        "matrix",
        "two factors",
        "observable",
        "rate",
        "small entry",
        "duration",
    ],
)
def test_a_feature_that_one_point_sees_is_right(solve, keys):
    assert_same_as_stepped(solve, 0.9, **{"parameters": {"omega": 3}, "sweep": {"x": X}} | keys)


def test_seeds_are_not_interpolated(solve):
    axes = {"seed": {"start": 0, "stop": 19, "num": 20}, "x": X | {"num": 100}}
    hamiltonian = "uniform(0.5, 1, 1, seed)[0]*sz + x*cos(5*t)*sx"
    assert_same_as_stepped(solve, parameters={"omega": 5}, sweep=axes, hamiltonian=hamiltonian)


def test_an_operator_that_vanishes_at_some_points_flags_none(solve):
    assert_same_as_stepped(solve, 0.5, **SPIN, sweep={"a": [0], "x": X}, average={"z": "x*jz(1)"})


def test_a_pole_of_an_averaged_operator_flags_only_its_own_points(solve):
    result = solve(**SPIN, sweep={"a": [1, 0, 2, 3, 4], "x": X}, average={"z": "jz(1)/a"})
    assert (result.status == xarray.where(result.a == 0, 3, 1)).all()


def test_results_do_not_depend_on_chunks_or_on_resuming(backend, tmp_path):
    workflow = {"workflow": "floquet", **SPIN, "sweep": PLANE, "track": "x"}
    options = {"backend": backend, "cluster": "direct", "quiet": True}
    whole = gpuflow.sweep(workflow, **options)
    workflow |= {"chunks": {"a": 7, "x": 10}, "output": "out.zarr"}
    gpuflow.sweep(workflow, **options)
    for chunk in ("0/2", "3/0", "5/4"):
        (tmp_path / "out.zarr/status/c" / chunk).unlink()
    xarray.testing.assert_allclose(gpuflow.sweep(workflow, **options), whole, rtol=0, atol=1e-13)


def test_the_key_is_no_part_of_a_run_and_the_summary_tells(capsys):
    workflow = {"workflow": "floquet", **SPIN, "sweep": PLANE, "output": "out.zarr"}
    stepped, interpolated = counts(gpuflow.sweep(workflow, cluster="direct", backend="numpy"))
    assert stepped < 500 < interpolated == 1800
    assert f"{stepped} points stepped, 1,800 interpolated" in capsys.readouterr().out
    gpuflow.sweep(workflow | {"interpolate": False}, cluster="direct", backend="numpy")
    assert "nothing left to compute" in capsys.readouterr().out


def test_a_patch_that_was_dropped_is_stepped_again(solve, monkeypatch):
    monkeypatch.setattr("gpuflow.dynamics.interpolation.interpolated_map._TABLES_KEPT", 0)
    result = rotating(solve, "0.1 + abs(x - 0.5)", chunks={"x": 150})
    assert_rotating(result, 0.1 + abs(result.x.values - 0.5))


@pytest.mark.parametrize("seed", range(6))
def test_random_fine_grids_are_within_their_error(seed, backend):
    for outcome in fine_trial(seed, backend, largest=5):
        assert outcome.is_good, outcome
        assert outcome.true_error <= outcome.estimate, outcome


@pytest.mark.parametrize("track", [None, "a", "x"])
def test_a_grid_whose_nodes_do_not_fit_is_cut_into_patches(solve, monkeypatch, track):
    monkeypatch.setattr(NodeStepper, "tuning", NodeStepper.tuning._replace(table_bytes=2**15))
    axes = {"a": PLANE["a"] | {"num": 60}, "k": [0.9, 1, 1.3], "x": PLANE["x"] | {"num": 60}}
    hamiltonian = "k*sz + x*cos(omega*t)*sx"
    assert_same_as_stepped(
        solve, 0.9, **SPIN | {"hamiltonian": hamiltonian}, sweep=axes, track=track
    )


def test_four_axes_are_interpolated_at_once(solve):
    axes = {name: {"start": 1, "stop": 1.01, "num": 13} for name in "abcd"}
    hamiltonian = "a*sz + b*cos(20*t + c)*sx + d*sy"
    assert_same_as_stepped(solve, parameters={"omega": 20}, sweep=axes, hamiltonian=hamiltonian)


def test_workers_agree_with_the_direct_loop():
    axes = {"a": PLANE["a"] | {"num": 150}, "x": PLANE["x"] | {"num": 150}}
    workflow, options = (
        {"workflow": "floquet", **SPIN, "sweep": axes},
        {"backend": "numpy", "quiet": True},
    )
    shared = gpuflow.sweep(workflow, cluster="cpu", workers=2, dashboard="127.0.0.1:0", **options)
    assert counts(shared)[1] == 150 * 150
    direct = gpuflow.sweep(workflow, cluster="direct", **options)
    xarray.testing.assert_allclose(shared.quasienergy, direct.quasienergy, rtol=0, atol=1e-10)

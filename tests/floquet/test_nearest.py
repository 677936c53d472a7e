"""`nearest` against all the levels of the same system."""

import numpy as np
import pytest
from chains import computed, random_chain
from reference import distance
from scipy.linalg import expm

import gpuflow
from gpuflow.backends.choice import open_backend
from gpuflow.errors import WorkflowError

ISING = {
    "parameters": {"L": 8},
    "steps": [
        {"duration": 1, "hamiltonian": "0.8*ring(L, sz, sz) + 0.45*ring(L, sz)"},
        {"kick": "0.7*ring(L, sx)"},
    ],
}
SMOOTH = {
    "parameters": {"L": 7, "omega": 7},
    "hamiltonian": "chain(L, sz, sz) + 0.4*site(sz, 0, L) + (0.6 + cos(omega*t))*chain(L, sx)",
}


@pytest.fixture(autouse=True)
def _filter_small_systems(monkeypatch):
    monkeypatch.setattr("gpuflow.workloads.floquet.nearest._ALWAYS_DENSE", 0)
    monkeypatch.setattr("gpuflow.workloads.floquet.nearest._DENSE_IF_CHEAPER", 0)


def window_of(whole, period, count, to):
    """The numbers of the nearest levels."""
    distances = abs(np.angle(np.exp(1j * (whole - to) * period)))
    return np.sort(np.argsort(distances, kind="stable")[:count])


def assert_window(found, u, period, count, to):
    """No level is missed, whichever of equally distant ones are at the edge."""
    values = np.linalg.eigvals(u) * np.exp(1j * to * period)
    ours = np.exp(-1j * (found["quasienergy"][0] - to) * period)
    assert found["status"][0] == 1
    assert (np.diff(found["quasienergy"][0]) >= 0).all()
    assert np.sort(abs(np.angle(ours))) == pytest.approx(
        np.sort(abs(np.angle(values)))[:count], abs=1e-8
    )
    modes = found["modes"][0]
    assert abs(modes.conj().T @ modes - np.eye(count)).max() < 1e-10
    assert np.linalg.norm(np.exp(1j * to * period) * u @ modes - modes * ours, axis=0).max() < 3e-8


@pytest.mark.parametrize(
    ("sites", "levels", "kinds", "real"),
    [
        (8, 2, ["diagonal", "sites"], True),
        (8, 2, ["diagonal", "sites"], False),
        (8, 2, ["pairs", "far", "diagonal"], False),
        (8, 2, ["diagonal"], True),
        (7, 2, ["bonds"], True),
        (7, 2, ["bonds", "sites"], False),
        (5, 3, ["far", "sites"], True),
    ],
)
@pytest.mark.parametrize("to", [0.3, "omega/2"])
def test_random_chains(solve, sites, levels, kinds, real, to):
    chain = random_chain(sites + len(kinds), sites, kinds, levels, real)
    result = solve(**chain.keys, nearest={"count": 11, "to": to}, save="modes")
    assert any("Lanczos" in x for x in result.solvers)
    found = {name: x.values[None] for name, x in result.items()}
    target = np.pi / chain.period if isinstance(to, str) else to
    assert_window(found, chain.until(None), chain.period, 11, target)


def test_through_the_kernels(with_kernels):
    chain = random_chain(0, 8, ["diagonal", "sites"], real=True)
    workflow = {"workflow": "floquet", **chain.keys, "nearest": {"count": 30}, "save": "modes"}
    found, methods = computed(workflow, with_kernels)
    assert "exact gates in a fused CUDA kernel" in methods
    assert_window(found, chain.until(None), chain.period, 30, 0)


@pytest.mark.parametrize("field", [0.0, 0.7])
@pytest.mark.parametrize("count", [5, 32])
def test_degenerate_levels_are_all_found(solve, field, count):
    """Free spins have levels with up to 70 copies, and a ring has pairs of momenta."""
    keys = ISING | {
        "steps": [{"duration": 1, "hamiltonian": f"{field}*ring(L, sz, sz)"}, ISING["steps"][1]]
    }
    u = solve(**keys, save="propagator").propagator.values
    result = solve(**keys, nearest={"count": count, "to": 0.2}, save="modes")
    assert_window({name: x.values[None] for name, x in result.items()}, u, 1, count, 0.2)


@pytest.mark.parametrize("count", [6, 40], ids=["filtered", "selected"])
@pytest.mark.parametrize(
    ("keys", "period"),
    [
        (SMOOTH, 2 * np.pi / 7),
        (
            SMOOTH
            | {
                "hamiltonian": SMOOTH["hamiltonian"] + " + square(omega*t + 1)*site(sy, 2, L)",
                "repeat": True,
            },
            2 * np.pi / 7,
        ),
        (
            ISING
            | {
                "parameters": {"L": 10},
                "sector": [{"operator": "translation(L)", "value": "exp(2j*pi/L)"}],
            },
            1,
        ),
        (
            ISING
            | {"parameters": {"L": 10}, "sector": [{"operator": "translation(L)", "value": 1}]},
            1,
        ),
    ],
)
def test_the_results_are_those_of_the_same_levels(solve, keys, period, count):
    keys = keys | {
        "expect": {"z": "site(sz, 1, L)", "up": "site(sx + 1j*sy, 0, L)"},
        "average": {"x": "cos(omega*t)*site(sx, 2, L)"},
        "entanglement": {"s": [0, 1, 3]},
        "save": ["average_energy", "unfolded", "gap_ratio", "modes"],
    }
    to = np.pi / period - 0.01  # so that the window wraps round the zone
    whole, result = solve(**keys), solve(**keys, nearest={"count": count, "to": to})
    kept = whole.isel(level=window_of(whole.quasienergy.values, period, count, to))
    assert result.status == 1
    for name in ("quasienergy", "z", "up", "x", "s", "average_energy", "unfolded_quasienergy"):
        assert result[name].values == pytest.approx(kept[name].values, abs=2e-5), name
    assert abs(result.modes).values == pytest.approx(abs(kept.modes).values, abs=2e-5)
    gaps = np.diff(np.sort(kept.quasienergy.values % (2 * np.pi / period)))
    ratios = np.minimum(gaps[1:], gaps[:-1]) / np.maximum(gaps[1:], gaps[:-1])
    assert float(result.gap_ratio) == pytest.approx(ratios.mean(), abs=1e-4)


def test_a_large_sector_is_never_written_out_on_the_host(solve, backend, monkeypatch):
    keys = ISING | {"parameters": {"L": 11}, "expect": {"z": "ring(L, sz, sz)"}}
    keys["sector"] = [
        {"operator": "translation(L)", "value": 1},
        {"operator": "reflection(L)", "value": 1},
    ]
    whole = solve(**keys)
    monkeypatch.setattr("gpuflow.limits.MATRIX_SIZE", 64)
    opened = open_backend(backend)
    monkeypatch.setattr(opened, "tuning", opened.tuning._replace(largest_dense=64))
    result = solve(**keys, nearest={"count": 8})
    kept = whole.isel(level=window_of(whole.quasienergy.values, 1, 8, 0))
    assert distance(result.quasienergy.values, kept.quasienergy.values) < 1e-8
    assert result.z.values == pytest.approx(kept.z.values, abs=1e-5)


@pytest.mark.parametrize("count", [4, 100])
def test_bad_points_are_flagged_alone(solve, count):
    keys = ISING | {"sweep": {"a": [0, 1, 2]}, "nearest": {"count": count, "to": "1/(a - 1)"}}
    keys["steps"] = [keys["steps"][0], {"kick": "ring(L, sx)/a"}]
    with pytest.warns(UserWarning, match="nearest.to is NaN"):
        result = solve(**keys, expect={"z": "ring(L, sz)"})
    assert result.status.values.tolist() == [3, 3, 1]
    assert np.isnan(result.z[:2]).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"nearest": {"count": 257}}, "it is 257, but the system has only 256 states"),
        ({"nearest": {"count": 0}}, "nearest.count"),
        ({"nearest": {"count": 2}, "save": "gap_ratio"}, "at least 3"),
        ({"save": "propagator"}, "computed from all the levels"),
        ({"harmonics": {"x": "ring(L, sx)"}}, "computed from all the levels"),
        ({"sweep": {"a": [1]}, "track": "a"}, "enter and leave"),
        ({"states": [[0] * 8]}, "matched with all"),
        ({"collapse": []}, "needs a unitary map"),
        ({"parameters": {"L": 27}}, "134,217,728"),
        ({"parameters": {"L": 20}, "nearest": {"count": 5000}}, "at most 4,096"),
        (
            {"parameters": {"L": 26}, "nearest": {"count": 4000}},
            r"need [\d,.]+ GiB, but a worker has",
        ),
        ({"sector": [{"operator": "ring(L, sz)", "value": 0}]}, "must commute"),
        ({"sector": [{"operator": "ring(L, sz)", "value": 1}]}, "no state has this eigenvalue"),
    ],
)
def test_refusals(solve, keys, message):
    with pytest.raises(WorkflowError, match=message):
        solve(**ISING | {"nearest": {"count": 4}} | keys)


def test_states_of_too_large_a_space_are_refused():
    keys = {
        "workflow": "floquet",
        "parameters": {"T": 1},
        "hamiltonian": "ring(40, sx, sx) + ring(40, sy, sy)",
        "sector": [{"operator": "chain(40, number(2))", "value": 1}],
    }
    for more in ({"save": "modes"}, {"entanglement": {"s": [0]}}):
        with pytest.raises(WorkflowError, match="states of the whole space"):
            gpuflow.sweep(keys | more, cluster="direct")


def test_a_written_diagonal_is_a_phase_whatever_its_norm(solve):
    energies, hops = 0.37 * np.arange(100) ** 2, np.eye(100, k=1) + np.eye(100, k=-1)
    steps = [{"duration": 1, "hamiltonian": np.diag(energies)}, {"kick": 3 * hops}]
    result = solve(steps=steps, nearest={"count": 5}, save="modes")
    found = {name: x.values[None] for name, x in result.items()}
    assert_window(found, expm(-3j * hops) * np.exp(-1j * energies), 1, 5, 0)


@pytest.mark.parametrize(("strength", "method"), [(0.1, "with no matrix"), (1000, "2048 x 2048")])
def test_a_large_norm_is_diagonalised(monkeypatch, capsys, strength, method):
    monkeypatch.setattr("gpuflow.workloads.floquet.nearest._DENSE_IF_CHEAPER", 4096)
    keys = {"parameters": {"T": strength}, "hamiltonian": "chain(11, sz, sz) + chain(11, sx)"}
    gpuflow.sweep(
        {"workflow": "floquet", **keys, "nearest": {"count": 5}}, dry_run=True, quiet=False
    )
    assert method in capsys.readouterr().out

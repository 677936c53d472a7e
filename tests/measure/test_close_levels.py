"""What is measured in the modes of close levels holds to √tolerance, or is flagged."""

import numpy as np
import pytest

from gpuflow import WorkflowError
from gpuflow.measure import close_levels

WITHIN = 1e-4
# A Rabi resonance of width g, seen from a frame that rocks, so that steps make errors.
ROCKING = {
    "operators": {
        "Z": "cos(2*sin(t))*sz - sin(2*sin(t))*sy",
        "Y": "cos(2*sin(t))*sy + sin(2*sin(t))*sz",
    },
    "hamiltonian": "(1 + d)/2*Z + g/2*(cos(t)*sx + sin(t)*Y) + cos(t)*sx",
}


def resonance(solve, width, **keys):
    found = solve(
        **ROCKING,
        parameters={"omega": 1, "g": width},
        sweep={"d": width * np.arange(-2, 3)},
        **keys,
    )
    return found, abs(found.d) / np.hypot(found.d, width)


@pytest.fixture
def sharpened(monkeypatch):
    """How many points each call has stepped again."""
    counts, original = [], close_levels.sharpened

    def counted(spectrum, period_map, rows, error):
        counts.append(len(rows))
        return original(spectrum, period_map, rows, error)

    monkeypatch.setattr(close_levels, "sharpened", counted)
    return counts


@pytest.mark.parametrize("method", ["propagator", "sambe"])
def test_a_resonance_as_narrow_as_the_tolerance_is_resolved(solve, method):
    keys = {"average": {"z": "Z"}, "expect": {"start": "sz"}, "method": method}
    found, exact = resonance(solve, 2.0**-26, **keys)
    assert (found.status == 1).all()
    assert abs(abs(found.z) - exact).max() <= WITHIN
    assert abs(abs(found.start) - exact).max() <= WITHIN


def test_one_that_rounding_blurs_is_flagged_and_keeps_its_quasienergies(solve):
    with pytest.warns(UserWarning, match="rounding leaves their modes in doubt"):
        found, _ = resonance(solve, 2.0**-38, average={"z": "Z"})
    assert (found.status == 2).all()
    np.testing.assert_allclose(abs(found.quasienergy), 0.5, atol=1e-8)
    assert (resonance(solve, 2.0**-38)[0].status == 1).all()


def test_close_levels_do_not_interfere_as_degenerate_ones_do(solve):
    keys = {"parameters": {"omega": 1}, "sweep": {"g": [0, 1e-9]}, "save": "transition_probability"}
    found = solve(**keys, hamiltonian="sz/2 + g*(cos(t)*sx + sin(t)*sy)")
    assert (found.status == 1).all()
    np.testing.assert_allclose(found.transition_probability[:, 0, 1], [0, 0.5], atol=WITHIN)


def test_levels_that_the_error_does_not_couple_are_not_stepped_again(solve, sharpened):
    found = solve(
        parameters={"omega": 1.3},
        sweep={"split": [0, 1e-9, 1e-7]},
        hamiltonian="kron(sz/2 + cos(omega*t)*sx, eye(2)) + split*kron(eye(2), sx)",
        average={"x": "kron(eye(2), sx + sz)"},
    )
    assert (found.status == 1).all()
    np.testing.assert_allclose(abs(found.x[1:]), 1, atol=WITHIN)
    assert not sharpened


@pytest.mark.parametrize(
    ("operators", "axis"),
    [
        ({"H": "-(x*sz + 0.9*sx)/2", "V": "sz"}, (-0.2, 0.2)),
        ({"H": "x*jz(1.5) + 0.7*jx(1.5) + 0.1*jz(1.5)^2", "V": "jz(1.5) + jy(1.5)"}, (-0.5, 0.5)),
    ],
)
def test_tracking_follows_a_basis_that_changes_its_signs(solve, operators, axis):
    size = 2 if "sz" in operators["V"] else 4
    keys = {"parameters": {"omega": 0.93}, "operators": operators, "track": "x", "chunks": {"x": 7}}
    keys["sweep"] = {"x": np.linspace(*axis, 60)}
    plain = solve(**keys, hamiltonian="H + 0.1*cos(omega*t)*V")
    moving = solve(
        **keys, hamiltonian=f"lowest(H, {size}) + 0.1*cos(omega*t)*in_eigenbasis(V, H, {size})"
    )
    np.testing.assert_allclose(moving.quasienergy, plain.quasienergy, atol=1e-8)
    np.testing.assert_allclose(moving.overlap[1:], plain.overlap[1:], atol=1e-6)


def test_tracking_follows_a_circuit_through_its_symmetric_point(solve):
    circuit = "(4, 1, 1, flux, 5)"
    found = solve(
        parameters={"omega": 2.3},
        sweep={"flux": np.linspace(-0.03, 0.03, 40)},
        hamiltonian=f"fluxonium{circuit} + 0.6*cos(omega*t)*fluxonium_phase{circuit}",
        track="flux",
    )
    assert found.overlap[1:].min() > 0.9
    np.testing.assert_allclose(found.quasienergy, found.quasienergy[::-1], atol=1e-7)


def test_a_cut_through_a_degenerate_level_is_refused_or_flagged(solve):
    keys = {"parameters": {"omega": 2}, "operators": {"H": "site(sz, 0, 2) + b*site(sz, 1, 2)"}}
    keys["hamiltonian"] = "lowest(H, 2) + cos(omega*t)*in_eigenbasis(site(sx, 0, 2), H, 2)"
    assert solve(**keys, sweep={"b": [0.5, 1, 2]}).status.values.tolist() == [1, 3, 1]
    with pytest.raises(WorkflowError, match="levels 1 and 2 of its H are degenerate"):
        solve(**keys | {"parameters": {"omega": 2, "b": 1}})


def test_an_eigenproblem_is_flagged_only_where_the_choice_of_vectors_shows(solve):
    keys = {"workflow": "eig", "structure": "hermitian", "lowest": 2, "sweep": {"b": [0.5, 1]}}
    keys["matrix"] = "site(sz, 0, 2) + b*site(sz, 1, 2)"
    assert solve(**keys, expect={"z": "site(sz, 0, 2)"}).status.values.tolist() == [1, 2]
    assert solve(**keys, expect={"z": "chain(2, sz)"}).status.values.tolist() == [1, 1]
    assert solve(**keys).status.values.tolist() == [1, 1]

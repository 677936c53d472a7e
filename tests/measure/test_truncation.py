"""A state that reaches the last level of a ladder is flagged, and keeps its numbers."""

import numpy as np
import pytest

RESONANT = {"hamiltonian": "dag(a)*a + F*cos(t)*(a + dag(a))", "expect": {"n": "dag(a)*a"}}


def cavity(solve, levels, **keys):
    return solve(parameters={"omega": 1}, operators={"a": f"destroy({levels})"}, **RESONANT | keys)


def test_an_evolution(solve):
    keys = {"workflow": "evolve", "sweep": {"F": [0.01, 0.1]}, "periods": [12]}
    with pytest.warns(UserWarning, match="last level.*converge: false"):
        found = cavity(solve, 10, initial="ket(10, 0)", **keys)
    assert found.status.values.tolist() == [1, 2]
    meant = cavity(solve, 10, initial="ket(10, 0)", converge=False, **keys)
    assert (meant.status == 1).all()
    np.testing.assert_allclose(found.n, meant.n, atol=1e-4)
    enough = cavity(solve, 50, initial="ket(50, 0)", **keys)
    assert (enough.status == 1).all()
    np.testing.assert_allclose(enough.n[:, 0], (12 * np.pi * enough.F) ** 2, rtol=1e-3)


@pytest.mark.parametrize("levels", [9, 300])
def test_a_state_that_comes_back_before_it_is_stored(solve, levels):
    """The displacement goes round a circle, once in each period."""
    radii = np.array([0.01, 0.6]) * np.sqrt(levels)
    keys = {"hamiltonian": "dag(a)*a + F*(a + dag(a))", "sweep": {"F": radii}, "periods": [1]}
    found = cavity(solve, levels, workflow="evolve", initial=f"ket({levels}, 0)", **keys)
    assert found.status.values.tolist() == [1, 2]


def test_a_steady_state(solve):
    found = cavity(solve, 8, sweep={"F": [0.02, 0.6]}, collapse=["sqrt(0.3)*a"], tolerance=1e-5)
    assert found.status.values.tolist() == [1, 2]
    assert found.n.notnull().all()


@pytest.mark.parametrize(
    "ladder",
    ["destroy(9)^2*0 + number(9)*1.3", "transmon(20, 0.2, 0.1, 9)", "fluxonium(4, 1, 1, 0.4, 9)"],
)
def test_only_the_levels_of_states_count(solve, ladder):
    keys = {"parameters": {"omega": 1}, "dims": [2, 9]}
    keys["hamiltonian"] = f"kron(0.37*sz, eye(9)) + kron(eye(2), {ladder})"
    assert solve(**keys, save="modes").status == 1
    assert solve(**keys, states=[[0, 0], [1, 7]]).status == 1
    assert solve(**keys, states=[[0, 0], [1, 8]]).status == 2


def test_a_short_ladder_is_a_model_with_so_few_levels(solve):
    keys = {"workflow": "evolve", "sweep": {"F": [0.1]}, "periods": 1}
    assert cavity(solve, 7, initial="ket(7, 6)", **keys).status == 1


@pytest.mark.parametrize(("bosons", "status"), [(7, 1), (8, 2)])
def test_a_sector_that_ends_at_the_cut_is_exempt(solve, bosons, status):
    found = solve(
        workflow="evolve",
        parameters={"T": 1},
        operators={"b": "destroy(8)"},
        hamiltonian="chain(2, dag(b), b) + chain(2, b, dag(b))",
        sector=[{"operator": "chain(2, number(8))", "value": bosons}],
        initial={"sites": [7, bosons - 7]},
        periods=2,
        save="state",
    )
    assert found.status == status

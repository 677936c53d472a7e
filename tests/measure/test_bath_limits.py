"""Where Floquet-Markov rates stop describing the system, and weight far out in a spectrum."""

import numpy as np
import pytest

QUBIT = {"parameters": {"omega": 1}, "hamiltonian": "sz/2 + A*cos(t)*sx", "average": {"p": "sp*sm"}}


def test_a_point_is_flagged_where_the_lindblad_equation_disagrees(solve):
    """So weak a drive sees a flat spectrum, which is `collapse` with that rate."""
    keys = QUBIT | {"sweep": {"A": np.geomspace(1e-6, 1e-2, 25)}}
    found = solve(**keys, baths=[{"operator": "sx", "spectrum": "1e-4*(nu > 0.5)"}])
    exact = solve(**keys, collapse=["sqrt(1e-4)*sm"]).p
    off = abs((found.population * found.p).sum("level") - exact)
    assert ((found.status == 1) <= (off <= 0.01)).all()
    assert ((found.status == 2) <= (off >= 0.003)).all()
    assert found.rate.notnull().all()


@pytest.mark.parametrize(("detuning", "status"), [(0, 2), (0.1, 1)])
def test_coupled_qubits_with_their_own_baths(solve, detuning, status):
    found = solve(
        parameters={"omega": 1.3},
        hamiltonian=f"chain(2, sz)/2 + {detuning}*site(sz, 0, 2) + 1e-6*chain(2, sx, sx) + 0.1*cos(omega*t)*chain(2, sx)",
        baths=[
            {"operator": f"site(sx, {i}, 2)", "spectrum": f"1e-4*ohmic(nu, {heat})"}
            for i, heat in enumerate([0.05, 2])
        ],
    )
    assert found.status == status


def test_close_levels_that_hold_nothing_are_no_fault(solve):
    found = solve(
        parameters={"omega": 7},
        hamiltonian="diag([0, 1, 1 + 1e-6])",
        baths=[{"operator": "jx(1) + jx(1)^2", "spectrum": "1e-3*ohmic(nu, 0.05)"}],
    )
    assert found.status == 1
    assert found.population.max() == pytest.approx(1)


@pytest.mark.parametrize(
    "system",
    [
        {"hamiltonian": "sz/2 + 4*cos(omega*t)*sx"},
        {"steps": [{"hamiltonian": "sz/2", "duration": "T"}, {"kick": "0.4*sx"}]},
    ],
    ids=["smooth", "kicked"],
)
def test_a_line_beyond_the_first_sidebands_counts(solve, system):
    centre, height = (17, 1e-3) if "hamiltonian" in system else (1100, 1e-2)
    found = solve(
        **system,
        parameters={"omega": 1.3},
        baths=[
            {"operator": "sz", "spectrum": f"1e-12*exp(-nu^2) + {height}*exp(-(nu - {centre})^2)"}
        ],
        harmonics={"x": "sz"},
        sidebands=int(centre / 1.3) + 10,
        tolerance=1e-10,
    )
    nu = found.quasienergy[0] - found.quasienergy[1] + 1.3 * found.harmonic
    spectrum = 1e-12 * np.exp(-(nu**2)) + height * np.exp(-((nu - centre) ** 2))
    exact = float((spectrum * abs(found.x[:, 0, 1]) ** 2).sum())
    assert exact > 1e-11
    assert found.status == 1
    assert float(found.rate[0, 1]) == pytest.approx(exact, rel=1e-4)

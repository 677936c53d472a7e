"""Sectors of momentum, parity, spin flip and particle number, level by level against QuSpin's."""

import numpy as np
import pytest
from reference import distance

basis = pytest.importorskip("quspin.basis")
operators = pytest.importorskip("quspin.operators")
pytestmark = pytest.mark.filterwarnings("ignore")  # QuSpin's own

PERIOD = 0.1


def assert_same_levels(solve, hamiltonian, sector, terms, states):
    checks = dict.fromkeys(["check_herm", "check_symm", "check_pcon"], False)
    energies = operators.hamiltonian(terms, [], basis=states, **checks).eigvalsh()
    sector = [{"operator": x, "value": value} for x, value in sector.items()]
    result = solve(parameters={"T": PERIOD, "L": states.L}, hamiltonian=hamiltonian, sector=sector)
    assert result.sizes["level"] == states.Ns
    found = np.exp(-1j * PERIOD * result.quasienergy.values)
    assert distance(found, np.exp(-1j * PERIOD * energies)) < 1e-10


def bonds(strength, length, reach=1):
    return [[strength, i, (i + reach) % length] for i in range(length)]


@pytest.mark.parametrize(
    ("length", "blocks", "sector"),
    [
        (10, {"kblock": 3}, {"translation(L)": "exp(2j*pi*3/L)"}),
        (9, {"pblock": -1}, {"reflection(L)": -1}),
        (
            10,
            {"Nup": 4, "kblock": 5, "pblock": -1},
            {"ring(L, sz)": -2, "translation(L)": -1, "reflection(L)": -1},
        ),
        (
            16,
            {"Nup": 8, "kblock": 0, "pblock": 1, "zblock": -1},
            {
                "ring(L, sz)": 0,
                "translation(L)": 1,
                "reflection(L)": 1,
                "prod(site(sx, i, L) for i in range(L))": -1,
            },
        ),
        (24, {"Nup": 3, "kblock": 8}, {"ring(L, sz)": -18, "translation(L)": "exp(2j*pi/3)"}),
    ],
)
def test_spins(solve, length, blocks, sector):
    terms = [
        ["xx", bonds(1, length)],
        ["yy", bonds(1, length)],
        ["zz", bonds(0.7, length) + bonds(0.3, length, 2)],
    ]
    further = "sum(site(sz, i, L)*site(sz, (i + 2) % L, L) for i in range(L))"
    hamiltonian = f"ring(L, sx, sx) + ring(L, sy, sy) + 0.7*ring(L, sz, sz) + 0.3*{further}"
    assert_same_levels(solve, hamiltonian, sector, terms, basis.spin_basis_1d(length, **blocks))


@pytest.mark.parametrize("momentum", [1, 5])
def test_the_sign_of_momentum(solve, momentum):
    """A current tells k from -k."""
    terms = [["+-", bonds(np.exp(0.4j), 6)], ["-+", bonds(np.exp(-0.4j), 6)]]
    terms.append(["nn", bonds(0.6, 6, 0)])
    hamiltonian = "exp(0.4j)*ring(L, dag(destroy(7)), destroy(7)) + exp(-0.4j)*ring(L, destroy(7), dag(destroy(7)))"
    sector = {"chain(L, number(7))": 6, "translation(L, 7)": f"exp(2j*pi*{momentum}/L)"}
    states = basis.boson_basis_1d(6, Nb=6, kblock=momentum)
    assert_same_levels(solve, hamiltonian + " + 0.6*ring(L, number(7)^2)", sector, terms, states)


def test_fermions(solve):
    terms = [["+-", bonds(1, 12) + bonds(0.4, 12, 2)], ["-+", bonds(-1, 12) + bonds(-0.4, 12, 2)]]
    terms.append(["nn", bonds(0.8, 12)])
    hop = "sum(dag(fermion(i, L))*(fermion((i + 1) % L, L) + 0.4*fermion((i + 2) % L, L)) for i in range(L))"
    hamiltonian = f"{hop} + dag({hop}) + 0.8*ring(L, number(2), number(2))"
    states = basis.spinless_fermion_basis_1d(12, Nf=4)
    assert_same_levels(solve, hamiltonian, {"chain(L, number(2))": 4}, terms, states)

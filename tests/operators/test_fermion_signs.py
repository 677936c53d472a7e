"""Fermions' exchange signs, against Slater determinants of free fermions."""

from itertools import combinations

import numpy as np
import pytest
from scipy.special import entr

HOP = "sum(J[i]*dag(fermion(i, L))*fermion((i + 1) % L, L) for i in range(L))"


@pytest.fixture
def fermions(solve):
    def run(bonds, count, symmetries=(), **keys):
        sector = {"chain(L, number(2))": count, **dict(symmetries)}
        return solve(
            **{"workflow": "eig", "structure": "hermitian", "matrix": f"{HOP} + dag({HOP})"} | keys,
            parameters={"L": len(bonds), "J": list(bonds)},
            sector=[{"operator": x, "value": value} for x, value in sector.items()],
        )

    return run


def orbitals(bonds):
    hops = np.roll(np.diag(bonds), 1, axis=1)
    return np.linalg.eigh(hops + hops.conj().T)


def entropy(filled, sites):
    occupations = np.linalg.eigvalsh(filled[sites] @ filled[sites].conj().T).clip(0, 1)
    return (entr(occupations) + entr(1 - occupations)).sum()


@pytest.mark.parametrize("count", [2, 3, 4])
def test_the_entropy_of_sites_that_are_apart(fermions, count):
    bonds = np.random.default_rng(count).uniform(0.5, 1.5, 7)
    cuts = {"a": [0, 2, 4], "b": [6, 1], "c": [2, 3], "d": [0, 1, 3, 5, 6]}
    found = fermions(bonds, count, lowest=1, entanglement=cuts)
    for name, sites in cuts.items():
        assert float(found[name][0]) == pytest.approx(entropy(orbitals(bonds)[1][:, :count], sites))


@pytest.mark.parametrize("collapse", [None, []])
def test_the_entropy_in_an_evolution(solve, collapse):
    bonds = np.array([1, 0.7, 1.2, 0.4])
    found = solve(
        workflow="evolve",
        parameters={"L": 4, "J": list(bonds), "T": 0.8},
        hamiltonian=f"{HOP} + dag({HOP})",
        collapse=collapse,
        initial={"sites": [1, 1, 0, 0]},
        periods=[1],
        entanglement={"s": [0, 2]},
    )
    levels, vectors = orbitals(bonds)
    filled = (vectors * np.exp(-0.8j * levels) @ vectors.T)[:, :2]
    assert float(found.s[0]) == pytest.approx(entropy(filled, [0, 2]), abs=1e-4)


@pytest.mark.parametrize(("length", "count"), [(6, 2), (7, 3), (8, 4), (15, 2), (16, 4), (30, 2)])
def test_sectors_of_momentum(fermions, length, count):
    """A flux tells k from -k."""
    levels = 2 * np.cos(2 * np.pi * np.arange(length) / length - 0.3)
    for momentum in (0, 1):
        value = np.exp(2j * np.pi * momentum / length)
        found = fermions([np.exp(0.3j)] * length, count, {"translation(L)": value})
        filled = (k for k in combinations(range(length), count) if sum(k) % length == momentum)
        exact = sorted(levels[list(k)].sum() for k in filled)
        np.testing.assert_allclose(found.eigenvalue, exact, atol=1e-10)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("length", [7, 8])
def test_sectors_of_reflection(fermions, length, count):
    bonds = [-1.0] * (length - 1) + [0]
    levels = orbitals(bonds)[0]  # the orbitals are even and odd in turn
    for odd in (0, 1):
        found = fermions(bonds, count, {"reflection(L)": (-1) ** odd})
        filled = (k for k in combinations(range(length), count) if sum(k) % 2 == odd)
        exact = sorted(levels[list(k)].sum() for k in filled)
        np.testing.assert_allclose(found.eigenvalue, exact, atol=1e-10)


def test_a_translation_moves_each_fermion_on(solve):
    moved = "translation(5)*fermion(i, 5)*dag(translation(5)) - fermion((i + 1) % 5, 5)"
    found = solve(workflow="svd", sweep={"i": range(5)}, matrix=moved)
    assert found.singular_value.max() < 1e-14

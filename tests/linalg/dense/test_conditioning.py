"""Eigenvalues of matrices that are far from normal are right or flagged."""

import numpy as np
import pytest
import scipy.linalg
from matrices import normal, unmatched

import gpuflow
from gpuflow.linalg.dense.eig import routes
from gpuflow.linalg.dense.eig.eig_kernel import EigRequest


def chain(size):
    """Hopping that favours one direction. The condition numbers grow as 2 to the size."""
    return 0.5 * np.eye(size, k=1) + 2 * np.eye(size, k=-1)


def levels_of_chain(size):
    return 2 * np.cos(np.pi * np.arange(size, 0, -1) / (size + 1))


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("size", [1, 3, 12])
def test_condition_numbers(opened, size, dtype):
    a, job = (
        normal((4, size, size), dtype),
        EigRequest(False, False, conditions=True, balances=False),
    )
    found = routes.eig(opened.xp.asarray(a), job, opened)
    for matrix, conditions in zip(a, opened.to_host(found.conditions), strict=True):
        _, u, v = scipy.linalg.eig(matrix, left=True)
        np.testing.assert_allclose(np.sort(conditions), np.sort(1 / abs(np.vecdot(u, v, axis=0))))


@pytest.mark.parametrize(("size", "status"), [(8, 1), (90, 2)])
def test_the_workflow_flags_what_misses_the_tolerance(solve, size, status):
    turn = np.linalg.qr(normal((size, size)))[0]
    matrix = turn @ chain(size) @ turn.T
    found = solve(workflow="eig", matrix=matrix)
    assert found.status == status
    assert unmatched(found.eigenvalue.values, levels_of_chain(size)) <= 2.5 * found.error
    assert np.isfinite(gpuflow.linalg.eigvals(matrix)).all()


def test_the_tolerance_of_an_exceptional_point(solve):
    keys = {"workflow": "eig", "sweep": {"g": [0.5, 1]}, "matrix": "jx(1) + 1j*g*jz(1)"}
    assert solve(**keys).status.values.tolist() == [1, 2]
    loose = solve(**keys, tolerance=1e-3)
    assert (loose.status == 1).all()
    assert abs(loose.eigenvalue[1]).max() <= 2 * loose.error[1]


@pytest.mark.parametrize(
    "matrix", ["eye(40)", "0*eye(3)", "destroy(6) + number(6)", "kron(eye(5), sx + sp)"]
)
def test_repeated_or_exact_eigenvalues_are_no_fault(solve, matrix):
    assert solve(workflow="eig", matrix=matrix).status == 1


def test_a_stable_chain_does_not_seem_to_grow(solve):
    found = solve(
        parameters={"omega": 5}, operators={"C": chain(80)}, generator="-1j*(1 + sin(omega*t))*C"
    )
    assert found.status == 2 or abs(found.exponent.real).max() < 1e-4


def test_a_dead_mode_has_no_exponent(solve):
    found = solve(
        parameters={"T": "pi"},
        sweep={"a": [1, 64]},
        generator=[[0, 1], ["cos(2*t) + a", 0]],
        save="modes",
    )
    assert (found.status == 1).all()
    assert abs(found.exponent[0].real.sum(skipna=False)) < 1e-4
    assert found.exponent[1].isnull().values.tolist() == [False, True]
    assert abs(found.multiplier[1, 1]) <= 1e-4 * abs(found.multiplier[1, 0])


def test_a_slow_leak_between_two_wells_is_right_or_flagged(solve):
    turn, leaks = np.linalg.qr(normal((3, 3)))[0], [1e-1, 1e-4, 1e-8]
    found = solve(
        parameters={"T": 5},
        operators={"Q": turn},
        sweep={"leak": leaks},
        hamiltonian="Q*diag([0, 500, 900])*dag(Q)",
        collapse=[
            f"{rate}*Q*ketbra(3, {i}, {j})*dag(Q)"
            for rate, i, j in [(1, 0, 1), ("sqrt(leak)", 2, 0), ("sqrt(leak)", 0, 2)]
        ],
    )
    off = np.linalg.norm(found.steady_state - turn @ np.diag([0.5, 0, 0.5]) @ turn.T, axis=(1, 2))
    assert (off <= found.error)[:2].all()
    assert found.status.values[[0, 2]].tolist() == [1, 2]

"""The block elimination of a Liouvillian, by array operations and by its kernels."""

import numpy as np
import pytest
from open_trials import lowering
from reference import superoperator

from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.density.flow import Flow
from gpuflow.dynamics.density.lindbladian import Lindbladian
from gpuflow.dynamics.density.open_system import OpenSystem
from gpuflow.dynamics.system import Segment, System
from gpuflow.expr.grid import Grid
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, ZERO
from gpuflow.steady.bands import Bands
from gpuflow.steady.elimination import Elimination
from gpuflow.steady.fused_elimination import FusedElimination

# The levels, the drive's power, and the exponents of two points. The last has blocks of 55.
SYSTEMS = [(3, 1, [0, 2j]), (9, 1, [0, -0.1]), (9, 3, [0.3 + 1j, 0]), (19, 2, [0, 0.5j])]


def assert_solves(method, backend, size, power, exponents):
    a, rate = lowering(size), np.array([0.7, 2.0])
    drive = (3 + 2j) * np.linalg.matrix_power(a, power) / size ** (power / 2)
    hamiltonian, jumps = 0.1 * (a.T @ a) ** 2 + drive + drive.conj().T, [0.3 * a, 0.1j * a.T]
    closed = System(size, (Segment(Operator.of(hamiltonian), ZERO, ONE),), ONE, ONE)
    system = OpenSystem.of(closed, list(map(Operator.of, jumps)))
    flow = Flow(Lindbladian(system, backend), Points(Grid(()), np.zeros(2, int), backend))
    right = np.random.default_rng(0).standard_normal((2, 2, size, size, 2)) @ [1, 1j]
    solve = method(Bands(system.entries[0]), flow, rate, np.array(exponents, complex))
    found, trace = backend.to_host(solve(backend.xp.asarray(right))), np.eye(size).ravel()
    for z, gamma, x, b in zip(exponents, rate, found, right, strict=True):
        deflated = superoperator(hamiltonian, jumps) + gamma / size * np.outer(trace, trace)
        x, b = x.reshape(2, -1).T, b.reshape(2, -1).T
        np.testing.assert_allclose(z * x - deflated @ x, b, atol=1e-10)


@pytest.mark.parametrize("system", SYSTEMS)
def test_array_operations(system):
    assert_solves(Elimination, CPU, *system)


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_kernels(with_kernels, system):
    assert_solves(FusedElimination, with_kernels, *system)

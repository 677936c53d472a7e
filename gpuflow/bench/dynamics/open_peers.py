"""The systems of `bench open` in other packages. Times are those of the solver's own call."""

import math
import os
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from gpuflow.bench.dynamics.floquet_peers import timed

KERR = 0.05
OMEGA, FIELD, DRIVE, DECAY, PERIODS = 4, 0.8, 0.6, 0.05, 10
TOLERANCE = 1e-8  # of each step, which leaves about the error of gpuflow's default
_TIMES = np.arange(PERIODS + 1) * math.tau / OMEGA


def _kerr(levels: int, detuning: float, drive: float) -> tuple[Any, Any]:
    a = sparse.diags_array(np.sqrt(np.arange(1, levels)), offsets=1).tocsr()
    return detuning * a.T @ a - KERR * a.T @ a.T @ a @ a + drive * (a + a.T), a


def kerr_by_scipy(levels: int, detuning: float, drive: float) -> float:
    (hamiltonian, a), one = _kerr(levels, detuning, drive), sparse.eye_array(levels)
    drift = -1j * hamiltonian - a.T @ a / 2
    liouvillian = sparse.kron(drift, one) + sparse.kron(one, drift.conj()) + sparse.kron(a, a)
    system = sparse.vstack([one.reshape(1, -1), liouvillian.tocsr()[1:]], format="csc")
    state = spsolve(system, np.eye(1, levels**2)[0])
    return float(np.arange(levels) @ state[:: levels + 1].real)


def kerr_by_qutip(levels: int, detuning: float, drive: float) -> tuple[float, float]:
    import qutip

    hamiltonian, a = map(qutip.Qobj, _kerr(levels, detuning, drive))
    seconds, state = timed(lambda: qutip.steadystate(hamiltonian, [a]))
    return seconds, qutip.expect(qutip.num(levels), state)


def _chain(spins: int) -> list[Any]:
    """The static H, what is driven, the magnetisation, and then the jumps."""

    def at(operator: Any, *sites: int) -> Any:
        factors = (operator if k in sites else np.eye(2) for k in range(spins))
        return reduce(partial(sparse.kron, format="csr"), map(sparse.csr_array, factors))

    x, z, down = np.eye(2)[::-1], np.diag([1.0, -1.0]), np.eye(2, k=-1)
    field = sum(at(x, k) for k in range(spins))
    ising = sum(at(z, k, k + 1) for k in range(spins - 1))
    magnetisation = sum(at(z, k) for k in range(spins)) / spins
    jumps = [DECAY**0.5 * at(down, k) for k in range(spins)]
    return [ising + FIELD * field, DRIVE * field, magnetisation, *jumps]


def chain_by_qutip(spins: int, runs: int) -> list[tuple[float, Any]]:
    import qutip as q

    static, driven, z, *jumps = map(q.Qobj, _chain(spins))
    hamiltonian = [static, [driven, lambda t: math.cos(OMEGA * t)]]
    start = q.basis(2**spins, 0)
    options = {"rtol": TOLERANCE, "atol": TOLERANCE / 100, "nsteps": 10**7}

    def solve() -> Any:
        return q.mesolve(hamiltonian, start, _TIMES, jumps, e_ops=[z], options=options).expect[0]

    return [timed(solve) for _ in range(runs)]


def chain_by_dynamiqs(spins: int, runs: int) -> list[tuple[float, Any]]:
    """After a run that compiles. Call it in a process of its own."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import dynamiqs as q
    import jax.numpy

    q.set_precision("double")
    q.set_progress_meter(False)
    static, driven, z, *jumps = (
        q.sparsedia_from_dict({int(k): x.diagonal(k) + 0j for k in x.todia().offsets})
        for x in _chain(spins)
    )
    hamiltonian = static + q.modulated(lambda t: jax.numpy.cos(OMEGA * t), driven)
    start = q.fock(2**spins, 0)
    method = q.method.Dopri8(rtol=TOLERANCE, atol=TOLERANCE / 100)

    def solve() -> Any:
        found = q.mesolve(hamiltonian, jumps, start, _TIMES, exp_ops=[z], method=method)
        return np.asarray(found.expects[0].real)

    return [timed(solve) for _ in range(1 + runs)][1:]

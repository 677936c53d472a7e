"""Levels and evolution of a kicked Ising chain with no matrix, and a Rabi chevron."""

import math
import statistics
import time
import timeit
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any
from unittest.mock import Mock

import numpy as np
import xarray
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import LinearOperator, eigsh
from threadpoolctl import threadpool_limits

from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.bench.harness.machine import copy_bandwidth, estimated_error, process_pool, sweeps
from gpuflow.bench.harness.table import Arm, Case, Table

_X, _Z = np.array([[0.0, 1], [1, 0]]), np.diag([1.0, -1])
_TARGET, _PERIODS, _CHEVRON_PERIODS, _AMPLITUDE = 1.0, 1000, 100, 0.05
_SPINS_PER_FACTOR = 5
_DEGREE = 0.6  # of the filter, times the states for each level


class _Chain:
    """One sample, as a workflow and written again in NumPy."""

    def __init__(self, spins: int) -> None:
        random = np.random.default_rng(spins)
        self.spins, self.size = spins, 2**spins
        self._couplings, self._kicks = (
            random.uniform(0.4, 1, spins - 1),
            random.uniform(0.4, 1, spins),
        )
        self._fields = random.uniform(0, math.tau, spins)

    def workflow(self, kind: str, **keys: Any) -> dict[str, Any]:
        ising = "sum(J[i]*site(sz, i, L)*site(sz, i + 1, L) for i in range(L - 1))"
        field = "sum({}[i]*site({}, i, L) for i in range(L))".format
        values = {"J": self._couplings, "g": self._kicks, "h": self._fields}
        return {
            "workflow": kind,
            "parameters": {"L": self.spins} | {name: x.tolist() for name, x in values.items()},
            "steps": [
                {"duration": 1, "hamiltonian": f"{ising} + {field('h', 'sz')}"},
                {"kick": field("g", "sx")},
            ],
            **keys,
        }

    def period(self) -> Any:
        """U, from the middle of the Ising step, where it is symmetric."""
        energies = np.zeros(1)
        for i, field in enumerate(self._fields):
            local = field + (self._couplings[i - 1] * np.resize([1, -1], 2**i) if i else 0)
            energies = np.stack([energies + local, energies - local], axis=1).ravel()
        half = np.exp(-0.5j * energies)
        gates = [math.cos(g) * np.eye(2) - 1j * math.sin(g) * _X for g in self._kicks]
        groups = (gates[k : k + _SPINS_PER_FACTOR] for k in range(0, self.spins, _SPINS_PER_FACTOR))
        factors = [reduce(np.kron, group) for group in groups]

        def apply(state: np.ndarray) -> Any:
            state = half * state
            for factor in factors:  # each product moves its spins from the front to the back
                state = state.reshape(len(factor), -1).T @ factor
            return half * state.ravel()

        return apply

    def filter(self, count: int) -> Any:
        period, degree = self.period(), max(1, round(_DEGREE * self.size / count))

        def apply(state: np.ndarray) -> Any:
            total = state
            for _ in range(degree):
                total = state + np.exp(1j * _TARGET) * period(total)
            return 2 * total.real - state

        return apply


def _levels(table: Table, spins: int, count: int, options: dict[str, Any], with_peer: bool) -> None:
    chain, nearest = _Chain(spins), {"count": count, "to": _TARGET}
    runs = 1 if spins > 18 or table.quick else 3
    samples, result, _ = sweeps(chain.workflow("floquet", nearest=nearest), runs, True, **options)
    arm = Arm(
        f"gpuflow, {options['backend']}", estimated_error, 1e-8, remark="the error is its residual"
    )
    table.add(arm, samples, result)
    if not with_peer:
        return
    # How often ARPACK applies the filter depends on the count, so a short chain tells.
    small = _Chain(min(spins, math.ceil(math.log2(16 * count))))
    action = Mock(side_effect=small.filter(count))
    counted = LinearOperator((small.size,) * 2, action, dtype=float)
    values, vectors = eigsh(counted, count, which="LA", tol=1e-9, v0=np.ones(small.size))
    residual = np.linalg.norm(action(vectors[:, 0]) - values[0] * vectors[:, 0]) / values[0]
    calls, state, timings = action.call_count - 1, np.ones(chain.size), {}
    for threads in {1, cpu_cores()}:
        with threadpool_limits(threads):
            timings[threads] = [
                x * calls
                for x in timeit.repeat(partial(chain.filter(count), state), number=1, repeat=3)
            ]
    threads = min(timings, key=lambda x: statistics.median(timings[x]))
    remark = f"one product with the filter, times the {calls} that {small.spins} spins took"
    table.add(Arm("SciPy's ARPACK", float, 1e-8, threads), timings[threads], residual, remark)


def _evolution(table: Table, spins: int, options: dict[str, Any]) -> None:
    chain, expect = _Chain(spins), {"z": "site(sz, 0, L)"}
    workflow = chain.workflow(
        "evolve", initial={"sites": [0] * spins}, periods=_PERIODS, expect=expect
    )
    samples, result, _ = sweeps(workflow, 1 if table.quick else 3, True, **options)

    def error(result: xarray.Dataset) -> float:
        """After three periods. The half steps at the ends change neither the start nor z."""
        period = chain.period()
        state = period(period(period(np.eye(1, chain.size).ravel())))
        weights = (abs(state) ** 2).reshape(2, -1).sum(axis=1)
        return max(estimated_error(result), abs(float(result.z[3]) - weights[0] + weights[1]))

    # No method can do less than read and write the state once in each period.
    floor = (
        0.0 if options["backend"] == "numpy" else 2 * 16 * chain.size * _PERIODS / copy_bandwidth()
    )

    def shares(seconds: float) -> dict[str, float]:
        return {"% of the floor's speed": 100 * floor / seconds} if floor else {}

    table.add(Arm(f"gpuflow, {options['backend']}", error, 1e-6, figures=shares), samples, result)


def _rabi_by_scipy(omega: float, amplitude: float) -> np.ndarray:
    def slope(t: float, u: np.ndarray) -> Any:
        return (-1j * (_Z / 2 + amplitude * math.cos(omega * t) * _X) @ u.reshape(2, 2)).ravel()

    solved = solve_ivp(
        slope, (0, math.tau / omega), np.eye(2).ravel() + 0j, "DOP853", rtol=1e-13, atol=1e-14
    )
    powers = (
        np.linalg.matrix_power(solved.y[:, -1].reshape(2, 2), n)
        for n in range(_CHEVRON_PERIODS + 1)
    )
    return np.array([abs(u[0, 1]) ** 2 for u in powers])


def _rabi_by_qutip(omega: float, amplitude: float) -> tuple[float, np.ndarray]:
    import qutip

    started, times = time.perf_counter(), np.arange(_CHEVRON_PERIODS + 1) * math.tau / omega
    h = [qutip.sigmaz() / 2, [qutip.sigmax(), lambda t: amplitude * math.cos(omega * t)]]
    found = qutip.sesolve(h, qutip.basis(2, 1), times, e_ops=[qutip.basis(2, 0).proj()])
    return time.perf_counter() - started, found.expect[0]


def _chevron(table: Table, side: int, options: dict[str, Any]) -> None:
    workflow = {
        "workflow": "evolve",
        "sweep": {
            "omega": {"start": 0.9, "stop": 1.1, "num": side},
            "A": {"start": _AMPLITUDE / 10, "stop": _AMPLITUDE, "num": side},
        },
        "hamiltonian": "sz/2 + A*cos(omega*t)*sx",
        "initial": [0, 1],
        "periods": _CHEVRON_PERIODS,
        "expect": {"excited": "ketbra(2, 0, 0)"},
    }
    samples, result, _ = sweeps(workflow, 3, True, **options)
    places = np.random.default_rng(0).integers(
        side, size=(cpu_cores() * (1 if table.quick else 16), 2)
    )
    points = [(float(result.omega[i]), float(result.A[j])) for i, j in places]
    reference = np.array([_rabi_by_scipy(*point) for point in points[:16]])

    def arm(name: str, allowed: float, threads: int) -> Arm:
        return Arm(
            name,
            lambda x: abs(x[:16] - reference).max(),
            allowed,
            threads,
            figures=lambda x: {"Points/s": side**2 / x},
        )

    table.add(
        arm(f"gpuflow, {options['backend']}", 2e-6, 1), samples, result.excited.values[*places.T]
    )
    if table.has("qutip"):
        with process_pool(cpu_cores()) as pool:
            runs = [pool.starmap(_rabi_by_qutip, points) for _ in range(2 if table.quick else 4)][
                1:
            ]
        samples = [statistics.mean(x for x, _ in run) * side**2 / cpu_cores() for run in runs]
        found = np.array([x for _, x in runs[0]])
        table.add(
            arm("QuTiP sesolve", 1e-2, cpu_cores()), samples, found, f"scaled from {len(points):,}"
        )


def cases(table: Table) -> Iterator[Case]:
    has_gpu = table.has("cupy")
    options = {"cluster": "direct", "backend": "cupy" if has_gpu else "numpy"}
    is_full = has_gpu and not table.quick
    count, lengths = (20, [10]) if table.quick else (200, [16, 18, 20] if has_gpu else [13])
    for spins in lengths:
        levels = partial(_levels, table, spins, count, options, with_peer=spins == lengths[0])
        yield Case(f"{count} levels of {spins} spins", levels)
    spins = 24 if is_full else 12 if table.quick else 16
    yield Case(f"{_PERIODS:,} periods of {spins} spins", partial(_evolution, table, spins, options))
    side = 500 if is_full else 10 if table.quick else 200
    title = f"A Rabi chevron of {side} x {side} points and {_CHEVRON_PERIODS} periods"
    yield Case(title, partial(_chevron, table, side, options))

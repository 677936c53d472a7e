"""Gates, their calibration and their optimal control, against QuTiP, SciPy and dynamiqs."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import minimize

from gpuflow.api import function
from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.bench.dynamics import search_peers as peers
from gpuflow.bench.harness.machine import process_pool, sweeps
from gpuflow.bench.harness.table import Arm, Case, Table

_GATE = {
    "workflow": "evolve",
    "operators": {"a": f"destroy({peers.LEVELS})"},
    "gate": {"target": "sx", "states": [0, 1]},
}
_START = {"amp": 0.9, "beta": 0, "anharmonicity": -0.2, "length": peers.DRAG_LENGTH}
_DRAG = _GATE | {
    "parameters": _START,
    "duration": "length",
    "hamiltonian": "pi*anharmonicity*dag(a)^2*a^2"
    " + amp*pi/(2*length)*((1 - cos(2*pi*t/length))*(a + dag(a))"
    " - beta/(anharmonicity*length)*sin(2*pi*t/length)*1j*(dag(a) - a))",
    "tolerance": 1e-10,
}
# QuTiP's tolerance bounds each step, so these leave it about the error that gpuflow is asked for.
_QUTIP_FOR_A_MAP, _QUTIP_FOR_A_SEARCH, _QUTIP_AS_REFERENCE = 1e-10, 1e-12, 1e-14
_LOSS, _GOAL, _LARGEST_CONTROL = 1e-4, 5e-6, 0.4


def _over(workflow: dict[str, Any], **axes: tuple[float, float, int]) -> dict[str, Any]:
    sweep = {k: dict(zip(("start", "stop", "num"), x, strict=True)) for k, x in axes.items()}
    return workflow | {"sweep": sweep, "parameters": {k: _START[k] for k in _START.keys() - axes}}


def _scaled(runs: list[tuple[float, Any]], total: int) -> tuple[list[float], Any, str]:
    """From the seconds and results of some points, to a row for all of them on all cores."""
    seconds = statistics.mean(x for x, _ in runs) * total / cpu_cores()
    return [seconds], np.array([x for _, x in runs]), f"scaled from {len(runs):,}"


def _one_point(table: Table) -> None:
    f, given = function(_DRAG, ["amp", "beta"], backend="numpy"), (-0.2, 1.0, 0.5)
    reference = peers.gate_by_qutip(*given, _QUTIP_AS_REFERENCE)[1]
    arm = partial(Arm, error=lambda x: abs(x - reference), allowed=1e-9)
    table.time(arm("gpuflow.function"), lambda: f(amp=given[1], beta=given[2])["infidelity"])
    times, found = zip(
        *(peers.gate_by_qutip(*given, _QUTIP_FOR_A_SEARCH) for _ in range(9)), strict=True
    )
    table.add(arm(f"QuTiP propagator at {_QUTIP_FOR_A_SEARCH:g}"), times, found[0])


def _gate_map(table: Table, side: int, options: dict[str, Any]) -> None:
    workflow = _over(_DRAG, amp=(0.5, 1.5, side), beta=(-2, 2, side))
    workflow |= {"collapse": [f"sqrt({_LOSS})*a", f"sqrt({_LOSS})*dag(a)*a"], "tolerance": 1e-9}
    samples, result, _ = sweeps(workflow, 1 if table.quick else 3, True, **options)
    places = np.random.default_rng(0).integers(
        side, size=(cpu_cores() * (1 if table.quick else 6), 2)
    )
    points = [(-0.2, float(result.amp[i]), float(result.beta[j])) for i, j in places]
    with process_pool(cpu_cores()) as pool:
        exact, runs = (
            pool.starmap(peers.gate_by_qutip, [(*x, tolerance, _LOSS) for x in points])
            for tolerance in (_QUTIP_AS_REFERENCE, _QUTIP_FOR_A_MAP)
        )
    arm = partial(Arm, error=lambda x: abs(x - [y for _, y in exact]).max())
    found = result.infidelity.where(result.status == 1).values[*places.T]
    table.add(arm(f"gpuflow, {options['backend']}", allowed=1e-8), samples, found)
    table.add(arm("QuTiP propagator", allowed=1e-6, threads=cpu_cores()), *_scaled(runs, side**2))


def _calibration(table: Table, count: int, options: dict[str, Any]) -> None:
    """Errors are the larger in amp and beta. SciPy's is its distance from gpuflow's."""
    find = {"vary": {"amp": [0.5, 1.5], "beta": [-2, 2]}, "minimize": "infidelity"}
    workflow = _over(_DRAG, anharmonicity=(-0.3, -0.15, count)) | {"find": find}
    samples, result, _ = sweeps(workflow, 1 if table.quick else 2, True, **options)
    rows = np.linspace(0, count - 1, min(count, cpu_cores())).astype(int)
    points = [(float(x), _QUTIP_FOR_A_SEARCH) for x in result.anharmonicity[rows]]
    with process_pool(cpu_cores()) as pool:
        row = _scaled(pool.starmap(peers.drag_by_scipy, points), count)
    found = np.stack([result.amp, result.beta], axis=1)[rows] / (result.status == 1).all().item()
    arm = partial(Arm, error=lambda _: abs(found - row[1]).max(), allowed=0.02)
    table.add(arm(f"gpuflow, {options['backend']}"), samples, found, "the error is the distance")
    table.add(arm("SciPy's L-BFGS-B over QuTiP", threads=cpu_cores()), *row)


def _pulse(table: Table, cells: int, options: dict[str, Any]) -> None:
    start = np.append(np.full(cells, 0.08), np.random.default_rng(1).normal(0, 0.02, cells))
    place = f"t/{peers.PULSE_LENGTH}, 'hold'"
    workflow = _GATE | {
        "parameters": {"w": start},
        "sweep": {"detuning": list(peers.DETUNINGS)},
        "duration": peers.PULSE_LENGTH,
        "hamiltonian": f"detuning*dag(a)*a + pi*{peers.PULSE_ANHARMONICITY}*dag(a)^2*a^2"
        f" + samples([w[k] for k in range({cells})], {place})*(a + dag(a))"
        f" + samples([w[k + {cells}] for k in range({cells})], {place})*1j*(dag(a) - a)",
        "tolerance": 1e-8,
    }
    goal, bounds = 0.1 if table.quick else _GOAL, [-_LARGEST_CONTROL, _LARGEST_CONTROL]
    find = {"vary": {"w": bounds}, "minimize": "infidelity", "over": "detuning", "below": goal}
    samples, result, _ = sweeps(workflow | {"find": find}, 1, True, **options)
    table.add(
        Arm("gpuflow, the search", float, goal, remark="the error is the infidelity"),
        samples,
        result.objective,
    )
    value = function(workflow, "w")
    gradient = function(workflow | {"derivatives": {"d": {"of": "infidelity", "by": "w"}}}, "w")
    table.time(
        Arm("gpuflow, one evaluation", lambda x: x["error"].max(), 1e-8), lambda: value(w=start)
    )
    table.time(
        Arm("gpuflow, one gradient", lambda x: x["d_error"].max(), 1e-5), lambda: gradient(w=start)
    )
    if table.quick or not table.has("dynamiqs"):
        return

    def with_slopes(x: np.ndarray) -> tuple[float, np.ndarray]:
        found = gradient(w=x)
        return found["infidelity"].mean(), found["d"].mean(axis=0)

    def stop(intermediate_result: Any) -> None:
        if intermediate_result.fun < goal:
            raise StopIteration

    # Any exact gradient leads L-BFGS-B the same way, so its calls are counted with the quick one.
    given = {"jac": True, "bounds": [bounds] * len(start), "options": {"ftol": 0, "gtol": 0}}
    calls = minimize(with_slopes, start, method="L-BFGS-B", callback=stop, **given).nfev
    with process_pool(1) as alone:
        times, found = zip(*alone.apply(peers.gradient_by_dynamiqs, (start, 3)), strict=True)
    arm = Arm("L-BFGS-B over dynamiqs", lambda x: abs(x - with_slopes(start)[1]).max(), 1e-4)
    table.add(arm, [calls * x for x in times], found[0], f"{calls:,} times one gradient")


def cases(table: Table) -> Iterator[Case]:
    has_gpu = table.has("cupy")
    options = {"cluster": "direct", "backend": "cupy" if has_gpu else "numpy"}
    # Each is for a check, a CPU and a GPU.
    size = 0 if table.quick else 1 + has_gpu
    side, count, cells = [(2, 1, 4), (100, 64, 40), (300, 4096, 40)][size]
    yield Case("One point of a DRAG gate", partial(_one_point, table), ("qutip",))
    title = f"A map of {side} x {side} gates with loss"
    yield Case(title, partial(_gate_map, table, side, options), ("qutip",))
    title = f"{count:,} DRAG calibrations"
    yield Case(title, partial(_calibration, table, count, options), ("qutip",))
    yield Case(f"A robust pulse of {2 * cells} controls", partial(_pulse, table, cells, options))

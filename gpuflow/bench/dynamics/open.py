"""Steady states and evolutions of large open systems, against QuTiP and dynamiqs."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuflow.api import sweep
from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.bench.dynamics import open_peers as peers
from gpuflow.bench.harness.machine import estimated_error, process_pool, sweeps
from gpuflow.bench.harness.table import Arm, Case, Table

_REFERENCE_TOLERANCE = 1e-9
_LARGEST_FOR_QUTIP, _LARGEST_FOR_DYNAMIQS = 8, 10  # spins


def _kerr_map(table: Table, levels: int, side: int, options: dict[str, Any]) -> None:
    """Errors are in the photon number, relative to the operator's size."""
    scale = levels / 100
    workflow = {
        "workflow": "steady",
        "operators": {"a": f"destroy({levels})"},
        "sweep": {
            "detuning": {"start": 0, "stop": 4 * scale, "num": side},
            "drive": {"start": 0.1, "stop": 4 * scale, "num": side},
        },
        "hamiltonian": f"detuning*dag(a)*a - {peers.KERR}*dag(a)^2*a^2 + drive*(a + dag(a))",
        "collapse": ["a"],
        "expect": {"photons": "dag(a)*a"},
    }
    samples, result, _ = sweeps(workflow, 1 if table.quick else 2, True, **options)
    good = np.argwhere(result.status.values == 1)
    places = np.random.default_rng(0).choice(good, cpu_cores() * (1 if table.quick else 4))
    points = [(levels, float(result.detuning[i]), float(result.drive[j])) for i, j in places]
    with process_pool(cpu_cores()) as pool:
        reference = np.array(pool.starmap(peers.kerr_by_scipy, points))

        def arm(name: str, allowed: float, threads: int) -> Arm:
            def error(photons: Any) -> float:
                return float(abs(photons - reference).max() / levels)

            return Arm(name, error, allowed, threads, figures=lambda x: {"Points/s": side**2 / x})

        flagged = f"{side**2 - len(good):,} flagged" * (len(good) < side**2)
        own = arm(f"gpuflow, {options['backend']}", 1e-8, 1)
        table.add(own, samples, result.photons.values[*places.T], flagged)
        if table.has("qutip"):
            runs = [pool.starmap(peers.kerr_by_qutip, points) for _ in range(3)][1:]
            samples = [statistics.mean(x for x, _ in run) * side**2 / cpu_cores() for run in runs]
            found, remark = np.array([x for _, x in runs[0]]), f"scaled from {len(points):,}"
            table.add(arm("QuTiP steadystate", 1e-4, cpu_cores()), samples, found, remark)


def _damped_chain(table: Table, spins: int, options: dict[str, Any]) -> None:
    """Errors are in the magnetisation, against gpuflow at a far smaller tolerance."""
    field = f"{peers.FIELD} + {peers.DRIVE}*cos(omega*t)"
    workflow = {
        "workflow": "evolve",
        "parameters": {"L": spins, "omega": peers.OMEGA},
        "hamiltonian": f"chain(L, sz, sz) + ({field})*chain(L, sx)",
        "collapse": f"[sqrt({peers.DECAY})*site(sm, i, L) for i in range(L)]",
        "initial": {"sites": [0] * spins},
        "periods": peers.PERIODS,
        "expect": {"z": "chain(L, sz)/L"},
    }
    samples, result, _ = sweeps(workflow, 1 if table.quick else 2, True, **options)
    reference = sweep(workflow | {"tolerance": _REFERENCE_TOLERANCE}, quiet=True, **options)

    def error(z: Any) -> float:
        return float(abs(z - reference.z.values).max())

    table.add(Arm(f"gpuflow, {options['backend']}", error, 1e-6), samples, result.z.values)
    others = [("QuTiP mesolve", peers.chain_by_qutip, "qutip")] * (spins <= _LARGEST_FOR_QUTIP)
    if options["backend"] == "cupy" and spins <= _LARGEST_FOR_DYNAMIQS:
        others.append(("dynamiqs", peers.chain_by_dynamiqs, "dynamiqs"))
    for name, solve, _ in (x for x in others if table.has(x[2])):
        with process_pool(1) as alone:
            times, found = zip(*alone.apply(solve, (spins, 2)), strict=True)
        table.add(Arm(f"{name} at {peers.TOLERANCE:g}", error, 1e-4), times, found[0])


def _lossy_readout(
    table: Table, levels: tuple[int, int], count: int, options: dict[str, Any]
) -> None:
    qubit, resonator = levels
    workflow = {
        "workflow": "steady",
        "parameters": {"omega": 1.0005},
        "operators": {
            "b": f"kron(destroy({qubit}), eye({resonator}))",
            "a": f"kron(eye({qubit}), destroy({resonator}))",
        },
        "sweep": {"drive": {"start": 0.0005, "stop": resonator * 1e-4, "num": count}},
        "hamiltonian": "0.7*dag(b)*b - 0.015*dag(b)^2*b^2 + dag(a)*a"
        " + (0.012*(b + dag(b)) + drive*cos(omega*t))*(a + dag(a))",
        "collapse": ["sqrt(1e-3)*a", "sqrt(1e-5)*b"],
        "average": {"photons": "dag(a)*a"},
    }
    samples, result, _ = sweeps(workflow, 1, True, **options)
    arm = Arm(
        f"gpuflow, {options['backend']}",
        estimated_error,
        1e-8,
        remark="the error is its own estimate",
    )
    table.add(arm, samples, result)


def cases(table: Table) -> Iterator[Case]:
    has_gpu = table.has("cupy")
    options = {"cluster": "direct", "backend": "cupy" if has_gpu else "numpy"}
    # Each is for a check, a CPU and a GPU.
    size = 0 if table.quick else 1 + has_gpu
    levels, side = [(20, 3), (100, 10), (100, 100)][size]
    title = f"{side} x {side} steady states of a Kerr oscillator of {levels} levels"
    yield Case(title, partial(_kerr_map, table, levels, side, options))
    for spins in [[3], [6, 8], [8, 10, 12]][size]:
        title = f"{peers.PERIODS} periods of {spins} damped spins"
        yield Case(title, partial(_damped_chain, table, spins, options))
    (qubit, resonator), count = [((2, 6), 1), ((3, 20), 2), ((6, 40), 16)][size]
    title = (
        f"{count} periodic steady states of a qubit and resonator of {qubit} x {resonator} levels"
    )
    yield Case(title, partial(_lossy_readout, table, (qubit, resonator), count, options))

"""Hermitian eigenproblems with vectors, against NumPy, CuPy, PyTorch and cuSOLVER's own call."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpuflow import linalg
from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.bench.harness.machine import on_host, synchronise
from gpuflow.bench.harness.table import Arm, Case, Table

# How many matrices, their size, and how many of the lowest levels are wanted.
_CASES = [(2**15, 8, 8), (2**15, 16, 16), (2**14, 32, 32), (4096, 64, 64), (256, 256, 10)]
_QUICK_CASES = [(64, 8, 8), (4, 64, 3)]
_ALLOWED = {"float32": 1e-4, "float64": 1e-13, "complex128": 1e-13}


def cases(table: Table) -> Iterator[Case]:
    for dtype in _ALLOWED:
        for count, size, lowest in _QUICK_CASES if table.quick else _CASES:
            title = f"{dtype}, {count} x {size} x {size}"
            title += f", the lowest {lowest}" if lowest < size else ""
            given = table, partial(_stack, count, size, dtype), lowest
            yield Case(f"On the CPU: {title}", partial(_on_the_cpu, *given))
            yield Case(f"On the device: {title}", partial(_on_the_device, *given), ("cupy",))


def _stack(count: int, size: int, dtype: str) -> np.ndarray:
    parts = 2 if np.dtype(dtype).kind == "c" else 1
    drawn = (
        np.random.default_rng(0)
        .standard_normal((count, size, parts * size), np.finfo(dtype).dtype)
        .view(dtype)
    )
    return np.asarray(drawn + drawn.conj().swapaxes(1, 2))


def _error(a: np.ndarray, lowest: int, found: Any) -> float:
    """Of the first matrix: its values, residuals and overlaps, relative to its norm."""
    a = a[0].astype(complex)
    expected = np.linalg.eigvalsh(a)
    values, vectors = (on_host(x[0])[..., :lowest].astype(complex) for x in found)
    misses = values - expected[:lowest], a @ vectors - vectors * values
    overlaps = abs(vectors.conj().T @ vectors - np.eye(lowest)).max()
    return float(max(overlaps, *(abs(x).max() / abs(expected).max() for x in misses)))


def _on_the_cpu(table: Table, stack: Callable[[], np.ndarray], lowest: int) -> None:
    a = stack()
    arm = Arm("gpuflow", partial(_error, a, lowest), _ALLOWED[a.dtype.name], cpu_cores())
    table.time_stack(arm, lambda n: linalg.eigh(a[:n], lowest=lowest), len(a), 4 * cpu_cores())
    table.time_stack(replace(arm, name="NumPy"), lambda n: np.linalg.eigh(a[:n]), len(a))


def _on_the_device(table: Table, stack: Callable[[], np.ndarray], lowest: int) -> None:
    import cupy

    given = cupy.asarray(a := stack())
    arm = Arm("gpuflow", partial(_error, a, lowest), _ALLOWED[a.dtype.name], wait=synchronise)
    table.time(arm, partial(linalg.eigh, given, lowest=lowest))
    table.time(replace(arm, name="XsyevBatched"), partial(_by_cusolver, given))
    peers: dict[str, Callable[[int], Any]] = {"CuPy": lambda n: cupy.linalg.eigh(given[:n])}
    if table.has("torch"):
        import torch

        peers["PyTorch"] = lambda n: torch.linalg.eigh(torch.from_dlpack(given[:n]))
    for name, peer in peers.items():
        try:
            table.time_stack(replace(arm, name=name), peer, len(a), least=4)
        except RuntimeError as failure:
            table.conclude(f"{name} failed: {str(failure)[:80]}")


def _by_cusolver(a: Any) -> tuple[Any, Any]:
    from gpuflow.backends.cuda import cusolver

    columns = a.conj() if a.dtype.kind == "c" else a.copy()  # it is column-major, and overwrites
    return cusolver.eigh_in_place(columns, vectors=True)[0], columns.swapaxes(1, 2)

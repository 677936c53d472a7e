"""What the engine adds to a user's own function, and the memory that a lazy input takes."""

import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import xarray
import zarr

from gpuflow import limits
from gpuflow.api import sweep
from gpuflow.backends.base import Array, Backend
from gpuflow.backends.choice import open_backend
from gpuflow.bench.harness.commands import watched
from gpuflow.bench.harness.table import Arm, Case, Table
from gpuflow.plugin import workload

_JOB_SECONDS, _QUICK_SECONDS = 10.0, 0.1
_BATCH_BYTES = {"numpy": 2**23, "cupy": 2**29}  # of the hand-written loop's matrices
_LAZY_SVD = """
import sys, dask.array, gpuflow, xarray
count, output, kind = int(sys.argv[1]), *sys.argv[2:]
stack = dask.array.random.default_rng(0).random((count, 512, 16), chunks=(250, 512, 16))
given = xarray.DataArray(stack, dims=("time", "y", "x"))
gpuflow.sweep({"workflow": "svd", "input": given}, output=output, cluster=kind, quiet=True)
"""


@workload(outputs={"energy": ["level"], "gap": []})
def spectrum(matrix: Array, xp: Any) -> dict[str, Array]:
    energy = xp.linalg.eigvalsh(matrix)
    return {"energy": energy, "gap": energy[:, 1] - energy[:, 0]}


def _terms(size: int) -> np.ndarray:
    drawn = np.random.default_rng(0).standard_normal((2, size, size))
    return np.asarray(drawn + drawn.swapaxes(1, 2))


def _by_gpuflow(size: int, count: int, backend: Backend, folder: str) -> None:
    fixed, varying = _terms(size)
    workflow = {
        "workflow": spectrum,
        "sweep": {"field": {"start": 0, "stop": 1, "num": count}},
        "operators": {"A": fixed, "B": varying, "matrix": "A + field*B"},
    }
    sweep(workflow, output=folder, backend=backend.name, cluster="direct", quiet=True)


def _by_hand(size: int, count: int, backend: Backend, folder: str) -> None:
    """The same arrays, uncompressed too, with a chunk for each batch."""
    xp, batch = backend.xp, min(count, _BATCH_BYTES[backend.name] // (8 * size**2))
    fixed, varying = xp.asarray(_terms(size))
    group, fields = zarr.open_group(folder, mode="w"), np.linspace(0, 1, count)
    group.create_array("field", data=fields, dimension_names=["field"], compressors=None)
    arrays = {
        name: group.create_array(
            name,
            shape=(count, *inner),
            chunks=(batch, *inner),
            dtype=dtype,
            compressors=None,
            dimension_names=["field", "level"][: 1 + len(inner)],
        )
        for name, inner, dtype in (
            ("energy", [size], "f8"),
            ("gap", [], "f8"),
            ("status", [], "u1"),
        )
    }
    for first in range(0, count, batch):
        part = slice(first, first + batch)
        matrices = fixed + xp.asarray(fields[part])[:, None, None] * varying
        for name, values in spectrum(matrices, xp).items():
            arrays[name][part] = backend.to_host(values)
        arrays["status"][part] = 1


def _timed(job: Callable[[str], None]) -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        job(folder)
        seconds = time.perf_counter() - started
        return seconds, np.asarray(zarr.open_array(folder, path="gap")[:])


def cases(table: Table, backend: str, kind: str) -> Iterator[Case]:
    for size in (32,) if table.quick else (8, 32):
        title = f"A user's function against a hand-written loop: {size} x {size} spectra"
        yield Case(title, partial(_against_a_loop, table, size, backend))
    if not table.quick:
        yield Case(
            "A lazy input ten times as large, as whole programs", partial(_lazy_input, table, kind)
        )


def _against_a_loop(table: Table, size: int, backend_name: str) -> None:
    wanted = _QUICK_SECONDS if table.quick else _JOB_SECONDS
    backend, count = open_backend(backend_name), 256
    _timed(partial(_by_gpuflow, size, count, backend))
    while (taken := _timed(partial(_by_hand, size, count, backend))[0]) < wanted / 5:
        count *= 4
    count = min(limits.AXIS_LENGTH, math.ceil(count * wanted / taken))
    # They take turns, so that a change in the machine's speed falls on both.
    arms = {"hand-written loop": _by_hand, "gpuflow, direct loop": _by_gpuflow}
    rounds = [
        [_timed(partial(arm, size, count, backend)) for arm in arms.values()]
        for _ in range(1 if table.quick else 3)
    ]
    error, medians = partial(_distance, rounds[0][0][1]), []
    for name, runs in zip(arms, zip(*rounds, strict=True), strict=True):
        samples = [seconds for seconds, _ in runs]
        table.add(Arm(name, error, 1e-10), samples, runs[-1][1])
        medians.append(statistics.median(samples))
    table.conclude(
        f"For {count:,} points, gpuflow takes {medians[1] / medians[0]:.2f} times as long."
    )


def _distance(expected: np.ndarray, found: np.ndarray) -> float:
    return float(abs(found - expected).max())


def _lazy_input(table: Table, kind: str) -> None:
    for count in (20_000, 200_000):
        with tempfile.TemporaryDirectory() as folder:
            output = f"{folder}/out"
            found = watched([sys.executable, "-c", _LAZY_SVD, str(count), output, kind], output, {})
            status = xarray.open_zarr(output).status.values
        name = f"{count * 512 * 16 * 8 / 1e9:.1f} GB"
        arm = Arm(name, _any_flagged, 0, figures=found.megabytes)
        table.add(arm, [found.seconds], status)


def _any_flagged(status: np.ndarray) -> float:
    return float((status != 1).any())

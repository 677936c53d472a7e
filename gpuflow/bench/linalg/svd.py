"""Singular values and vectors against NumPy, CuPy and PyTorch."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from dask.base import compute
from dask.delayed import delayed

from gpuflow import linalg
from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.bench.harness.machine import on_host, sweeps, synchronise, warm_cluster
from gpuflow.bench.harness.table import Arm, Case, Table
from gpuflow.engine.executors.tuning import GPU_THREADS

Shape = tuple[int, int, int]
_SHAPES = [
    (16, 1024, 1024),
    (256, 256, 256),
    (4096, 64, 64),
    (65536, 32, 32),
    (262144, 8, 8),
    (256, 4096, 64),
]
_QUICK_SHAPES = [(8, 64, 64), (512, 8, 8)]
_VARIANTS = [("float32", False), ("float32", True), ("float64", False)]
_ALLOWED = {"float32": 2e-3, "float64": 1e-11}  # loose: solvers in single precision need it
_EQUAL = {"float32": 1e-5, "float64": 1e-12}
_CHECKED = 2  # matrices
_RANK = 10


def cases(table: Table) -> Iterator[Case]:
    shapes = {" x ".join(map(str, x)): x for x in (_QUICK_SHAPES if table.quick else _SHAPES)}
    for (dtype, vectors), (text, shape) in itertools.product(_VARIANTS, shapes.items()):
        title, given = (
            f"{dtype} {'with vectors' if vectors else 'values'}, {text}",
            (table, shape, dtype, vectors),
        )
        yield Case(f"On the CPU: {title}", partial(_on_the_cpu, *given))
        yield Case(f"On the device: {title}", partial(_on_the_device, *given), ("cupy",))
    for dtype, text in itertools.product(("float32", "float64"), list(shapes)[:2]):
        if shapes[text][2] > _RANK:
            truncated = partial(_on_the_device, table, shapes[text], dtype, True, _RANK)
            yield Case(f"On the device: {dtype} with rank={_RANK}, {text}", truncated, ("cupy",))
    for text in list(shapes)[: 1 if table.quick else 3]:
        yield Case(
            f"From the host and back: float32 values, {text}",
            partial(_from_the_host, table, shapes[text]),
        )


def _stack(shape: Shape, dtype: str) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.dtype(dtype))


def _checker(a: np.ndarray) -> Callable[[Any], float]:
    """The error of the first matrices' values, relative to the largest, and of their vectors."""
    a = a[:_CHECKED].astype(float)
    expected = np.linalg.svdvals(a)

    def error(found: Any) -> float:
        parts = found if isinstance(found, tuple) else (found,)
        factors = [on_host(x[:_CHECKED]).astype(float) for x in parts]
        values = factors[len(factors) // 2]
        count, rank = values.shape
        errors = [abs(values - expected[:count, :rank]).max() / expected.max()]
        if len(factors) > 1:
            u, _, vh = factors
            errors += [
                abs(u * values[:, None] - a[:count] @ vh.swapaxes(1, 2)).max() / expected.max()
            ]
            errors += [
                abs(values[..., None] * vh - u.swapaxes(1, 2) @ a[:count]).max() / expected.max()
            ]
            errors += [
                abs(x @ x.swapaxes(1, 2) - np.eye(rank)).max() for x in (u.swapaxes(1, 2), vh)
            ]
        return float(np.max(errors))

    return error


def _routine(module: Any, vectors: bool, **options: Any) -> Callable[[Any], Any]:
    if vectors:
        return lambda a: tuple(module.svd(a, full_matrices=False, **options))
    if hasattr(module, "svdvals"):
        return partial(module.svdvals, **options)
    return partial(module.svd, compute_uv=False)


def _on_first(routine: Callable[[Any], Any], a: Any, count: int) -> Any:
    return routine(a[:count])


def _on_the_cpu(table: Table, shape: Shape, dtype: str, vectors: bool) -> None:
    """Both take the same part of the stack, with every core."""
    count = min(shape[0], max(cpu_cores(), 2**20 * cpu_cores() // (shape[1] * shape[2])))
    a = _stack((count, *shape[1:]), dtype)
    arm = Arm("gpuflow", _checker(a), _EQUAL[dtype], cpu_cores(), remark=f"{count:,} of them")
    table.time(arm, partial(linalg.svd if vectors else linalg.svdvals, a))
    table.time(replace(arm, name="NumPy"), partial(_routine(np.linalg, vectors), a))


def _on_the_device(
    table: Table, shape: Shape, dtype: str, vectors: bool, rank: int | None = None
) -> None:
    """The peers have no way to ask for a few exact components, so they compute all."""
    import cupy

    def unchanged(stack: Any) -> Any:
        return stack

    a, own = _stack(shape, dtype), partial(linalg.svd if vectors else linalg.svdvals, rank=rank)
    routines: dict[str, tuple[Any, Any]] = {
        "gpuflow": (own, unchanged),
        "CuPy": (_routine(cupy.linalg, vectors), unchanged),
    }
    if table.has("torch"):
        import torch

        for driver in ("gesvda", "gesvdj", "gesvd"):
            routines[f"PyTorch {driver}"] = (
                _routine(torch.linalg, vectors, driver=driver),
                torch.from_dlpack,
            )
    left, right = (np.linalg.qr(x.astype(float))[0] for x in (a[0], a[1, : a.shape[2]]))
    graded = (left * np.logspace(0, -20, len(right)) @ right).astype(a.dtype)[None]
    given, error, graded_error = cupy.asarray(a), _checker(a), _checker(graded)
    for name, (routine, convert) in routines.items():
        try:
            missed = graded_error(routine(convert(cupy.asarray(graded))))
            remark = "" if missed <= _EQUAL[a.dtype.name] else f"off by {missed:.0e} if graded"
        except RuntimeError:
            remark = "fails if graded"
        arm = Arm(name, error, _ALLOWED[a.dtype.name], wait=synchronise, remark=remark)
        try:
            if name == "gpuflow":
                table.time(arm, partial(routine, given))
            elif name == "PyTorch gesvda":
                table.time(arm, partial(_in_parts, routine, convert(given)))
            else:
                table.time_stack(arm, partial(_on_first, routine, convert(given)), len(a))
        except RuntimeError as failure:
            table.conclude(f"{name} failed: {str(failure)[:80]}")


def _in_parts(routine: Callable[[Any], Any], a: Any) -> Any:
    """cuSOLVER's batched routines fail on a long stack. Returns the first part's result."""
    found = [routine(a[first : first + 2**14]) for first in range(0, len(a), 2**14)]
    return found[0]


def _from_the_host(table: Table, shape: Shape) -> None:
    a, kind = _stack(shape, "float32"), table.cluster_kind()
    arm, has_gpu = Arm("", _checker(a), _ALLOWED["float32"]), table.has("cupy")
    on_cores = replace(arm, threads=cpu_cores())
    if has_gpu:
        import cupy

        in_memory = replace(arm, name="gpuflow.linalg")
        table.time(in_memory, lambda: linalg.svdvals(cupy.asarray(a)).get())
    graph = warm_cluster(kind, 1 if kind == "cuda" else cpu_cores())
    with tempfile.TemporaryDirectory() as folder, graph as address:
        np.save(path := f"{folder}/stack.npy", a)
        for name, cluster in (("direct", "direct"), ("as a graph", address)):
            samples, result, _ = sweeps({"workflow": "svd", "input": path}, 3, cluster=cluster)
            with_gpu = 1 if cluster == "direct" else GPU_THREADS
            threads = with_gpu if kind == "cuda" else cpu_cores()
            own = replace(arm, name=f"gpuflow, {name}", threads=threads)
            table.add(own, samples, result.singular_value.values, "from a file to a store")
    table.time_stack(replace(on_cores, name="NumPy"), lambda n: np.linalg.svdvals(a[:n]), len(a))
    for name, (call, threads) in _cupy_ways(a).items() if has_gpu else ():
        table.time_stack(replace(arm, name=name, threads=threads), call, len(a), least=4)
    if has_gpu and table.has("torch"):
        import torch

        def with_torch(driver: str | None, count: int) -> Any:
            return torch.linalg.svdvals(torch.from_numpy(a[:count]).cuda(), driver=driver).cpu()

        for name, driver in (("PyTorch", None), ("PyTorch gesvda", "gesvda")):
            table.time_stack(replace(arm, name=name), partial(with_torch, driver), len(a))


def _cupy_ways(a: np.ndarray) -> dict[str, tuple[Callable[[int], Any], int]]:
    """Each with its threads."""
    import cupy

    def values(matrix: np.ndarray) -> Any:
        return cupy.linalg.svd(cupy.asarray(matrix), compute_uv=False)

    def loop(count: int) -> np.ndarray:
        found = np.empty((count, a.shape[2]), a.dtype)
        for index in range(count):
            found[index] = values(a[index]).get()
        return found

    def comprehension(count: int) -> Any:
        return cupy.stack([values(matrix) for matrix in a[:count]]).get()

    def lazily(count: int) -> np.ndarray:
        task = delayed(lambda index: values(a[index]).get())
        return np.array(compute(*map(task, range(count)), scheduler="threads", num_workers=4))

    def streams(count: int) -> np.ndarray:
        started = []
        for matrix in a[:count]:
            with cupy.cuda.Stream(non_blocking=True) as stream:
                started.append((values(matrix), stream))
        return np.array([found.get(stream=stream) for found, stream in started])

    return {
        "CuPy loop": (loop, 1),
        "CuPy list comprehension": (comprehension, 1),
        "CuPy in dask.delayed": (lazily, 4),
        "CuPy, a stream for each": (streams, 1),
    }

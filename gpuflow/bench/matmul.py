"""Attention's masked products against dense products and masking."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray
import zarr
from zarr.codecs import Crc32cCodec

import gpuflow
from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.bench.machine import on_host, synchronise, warm_cluster
from gpuflow.bench.table import Arm, Table
from gpuflow.engine.executors.tuning import GPU_THREADS
from gpuflow.linalg import Blocks, masked_matmul, to_dense

_FIXED = {"pattern": "fixed", "block": 16, "local": 4, "global": 1}
_LENGTH, _WIDTH = 512, 64
_ALLOWED, _TOGETHER = 2e-6, 10
_BLOCK = np.arange(_LENGTH) // 16
_KEPT = (_BLOCK[:, None] // 4 == _BLOCK // 4) | (_BLOCK % 4 == 3)


def run(table: Table) -> None:
    count, generator = 8 if table.quick else 1024, np.random.default_rng(0)
    shapes = ((_LENGTH, _WIDTH), (_WIDTH, _LENGTH))
    q, k = (generator.standard_normal((count, *x), "f") for x in shapes)
    shape = f"{count} x ({_LENGTH} x {_WIDTH} x {_LENGTH})"
    if table.begin(f"On the CPU: Q K, {shape}"):
        _on_the_cpu(table, q, k)
    if table.has("cupy"):
        _on_the_device(table, q, k, shape)
    for layout in ("blocks", "dense"):
        if table.begin(f"From zarr to zarr on one worker: {layout}"):
            _between_stores(table, q, k, layout)


def _checker(a: Any, b: Any, kept: Any) -> Callable[[Any], float]:
    """The error of the first matrix, relative to its largest entry."""
    expected = on_host(a[0]).astype(float) @ on_host(b[0]) * kept

    def error(found: Any) -> float:
        first = (
            to_dense(found._replace(blocks=found.blocks[0]))
            if isinstance(found, Blocks)
            else found[0]
        )
        return float(abs(on_host(first) - expected).max() / abs(expected).max())

    return error


def _masked(product: Any, kept: Any) -> Any:
    product *= kept
    return product


def _on_the_cpu(table: Table, q: np.ndarray, k: np.ndarray) -> None:
    arm, kept = Arm("", _checker(q, k, _KEPT), _ALLOWED, cpu_cores()), _KEPT.astype("f")
    for layout in ("blocks", "dense"):
        call = partial(masked_matmul, q, k, _FIXED, layout=layout)
        table.time(replace(arm, name=f"gpuflow, {layout}"), call)
    table.time(replace(arm, name="NumPy matmul and masking"), lambda: _masked(q @ k, kept))
    table.time_stack(
        replace(arm, name="NumPy einsum and masking"),
        lambda n: _masked(np.einsum("bik,bkj->bij", q[:n], k[:n]), kept),
        len(q),
    )


def _on_the_device(table: Table, q: Any, k: Any, shape: str) -> None:
    import cupy

    q, k, kept = cupy.asarray(q), cupy.asarray(k), cupy.asarray(_KEPT)
    v, p, bandwidth = cupy.ascontiguousarray(k.swapaxes(1, 2)), q @ k * kept, 0.0
    if table.begin("On the device: a copy, which sets the memory floor"):
        copy = Arm("CuPy", lambda x: float(abs(x[0] - p[0]).max()), 0, wait=synchronise)
        copy = replace(copy, figures=lambda seconds: {"GB/s": 2e-9 * p.nbytes / seconds})
        bandwidth = (
            1e9
            * table.time(copy, partial(_copied, p, cupy.zeros_like(p)), _TOGETHER).figures["GB/s"]
        )
    dense, blocks = q.nbytes + k.nbytes + p.nbytes, q.nbytes + k.nbytes + p.nbytes * _KEPT.mean()

    def compare(a: Any, b: Any, masked: Any, own: dict[str, tuple[Any, float]]) -> None:
        arm = Arm("", _checker(a, b, masked), _ALLOWED, wait=synchronise)
        for name, (call, moved) in own.items():
            floor = {"% of the floor's speed": 100 * moved / bandwidth} if bandwidth else {}
            each = replace(arm, figures=partial(_over, floor))
            unchecked = partial(call, check_finite=False)
            table.time(replace(each, name=f"gpuflow, {name}"), unchecked, _TOGETHER)
            table.time(replace(each, name=f"gpuflow, {name}, checked"), call, _TOGETHER)
        finish = (lambda x: x) if masked is True else partial(_masked, kept=kept)
        if masked is not True:
            whole = partial(masked_matmul, a, b, check_finite=False)
            table.time(
                replace(arm, name="gpuflow, not split, and masking"),
                lambda: finish(whole()),
                _TOGETHER,
            )
        suffix = "" if masked is True else " and masking"
        table.time(replace(arm, name=f"CuPy matmul{suffix}"), lambda: finish(a @ b), _TOGETHER)
        if table.has("torch"):
            import torch

            x, y, hidden = map(torch.from_dlpack, (a, b, ~kept))
            fill = (lambda z: z) if masked is True else lambda z: z.masked_fill_(hidden, 0)
            pytorch = replace(arm, name=f"PyTorch bmm{suffix}")
            table.time(pytorch, lambda: fill(torch.bmm(x, y)), _TOGETHER)

    if table.begin(f"On the device: Q K, {shape}"):
        scores = partial(masked_matmul, q, k, _FIXED)
        compare(
            q,
            k,
            _KEPT,
            {"blocks": (partial(scores, layout="blocks"), blocks), "dense": (scores, dense)},
        )
    if table.begin("On the device: P V with that mask on P"):
        held = masked_matmul(q, k, _FIXED, layout="blocks")
        own = {
            "dense P": partial(masked_matmul, p, v, a_mask=_FIXED),
            "P in blocks": partial(masked_matmul, held, v),
        }
        compare(p, v, True, {name: (call, blocks) for name, call in own.items()})
    if table.begin("On the device: Q K with a full mask"):
        compare(q, k, True, {"dense": (partial(masked_matmul, q, k, {"pattern": "full"}), dense)})


def _copied(source: Any, target: Any) -> Any:
    target.data.copy_from_device_async(source.data, source.nbytes)
    return target


def _over(numerators: dict[str, float], seconds: float) -> dict[str, float]:
    return {name: value / seconds for name, value in numerators.items()}


def _between_stores(table: Table, q: np.ndarray, k: np.ndarray, layout: str) -> None:
    """The whole call also takes the inputs' fingerprints, connects, and opens the result."""
    kind, codecs = table.cluster_kind(), [Crc32cCodec()]
    with tempfile.TemporaryDirectory() as folder, warm_cluster(kind, 1) as address:
        inputs = {
            name: zarr.create_array(
                f"{folder}/{name}", data=x, chunks=(16, *x.shape[1:]), compressors=codecs
            )
            for name, x in (("a", q), ("b", k))
        }
        workflow = {"workflow": "masked_matmul", "mask": _FIXED, "layout": layout}
        workflow |= {name: f"{folder}/{name}" for name in inputs}
        options: dict[str, Any] = {"cluster": address, "overwrite": True, "quiet": True}

        def first_matrix(result: xarray.Dataset) -> Any:
            return (to_dense(result) if layout == "blocks" else result["product"])[:1].values

        results, error = [], _checker(q, k, _KEPT)

        def sweep() -> None:
            results.append(gpuflow.sweep(workflow, output=f"{folder}/out", **options))

        threads = GPU_THREADS if kind == "cuda" else cpu_cores()
        arm = Arm(
            "gpuflow, the whole call", lambda _: error(first_matrix(results[-1])), _ALLOWED, threads
        )
        table.time(arm, sweep)
        seconds = [result.attrs["seconds"] for result in results[1:]]
        table.add(replace(arm, name="gpuflow, the store's seconds"), seconds, None)
        done = zarr.open_array(f"{folder}/out/{'blocks' if layout == 'blocks' else 'product'}")
        chunk = np.asarray(done[: done.chunks[0]])

        def only_reading_and_writing() -> Any:
            shape: dict[str, Any] = {
                "shape": done.shape,
                "chunks": done.chunks,
                "dtype": done.dtype,
            }
            out = zarr.create_array(f"{folder}/copy", **shape, compressors=codecs, overwrite=True)
            for first in range(0, len(q), len(chunk)):
                part = slice(first, min(first + len(chunk), len(q)))
                for array in inputs.values():
                    array[part]
                out[part] = chunk[: part.stop - first]
            return out

        copying = Arm(
            "zarr, only reading and writing", lambda x: float(abs(x[0] - chunk[0]).max()), 0
        )
        table.time(copying, only_reading_and_writing)

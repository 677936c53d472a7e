"""Attention's masked products against dense products and masking."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray
import zarr
from zarr.codecs import Crc32cCodec

import gpuflow
from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.bench.harness.machine import copy_bandwidth, on_host, synchronise, warm_cluster
from gpuflow.bench.harness.table import Arm, Case, Table
from gpuflow.engine.executors.tuning import GPU_THREADS
from gpuflow.linalg import Blocks, masked_matmul, to_dense

_FIXED = {"pattern": "fixed", "block": 16, "local": 4, "global": 1}
_LENGTH, _WIDTH = 512, 64
_ALLOWED, _TOGETHER = 2e-6, 10
_BLOCK = np.arange(_LENGTH) // 16
_KEPT = (_BLOCK[:, None] // 4 == _BLOCK // 4) | (_BLOCK % 4 == 3)


def cases(table: Table) -> Iterator[Case]:
    count, generator = 8 if table.quick else 1024, np.random.default_rng(0)
    shapes = ((_LENGTH, _WIDTH), (_WIDTH, _LENGTH))
    q, k = (generator.standard_normal((count, *x), "f") for x in shapes)
    shape = f"{count} x ({_LENGTH} x {_WIDTH} x {_LENGTH})"
    yield Case(f"On the CPU: Q K, {shape}", partial(_on_the_cpu, table, q, k))
    for title, products in {
        f"Q K, {shape}": _scores,
        "P V with that mask on P": _weighted_values,
        "Q K with a full mask": _all_scores,
    }.items():
        yield Case(
            f"On the device: {title}", partial(_on_the_device, table, q, k, products), ("cupy",)
        )
    for layout in ("blocks", "dense"):
        between_stores = partial(_between_stores, table, q, k, layout)
        yield Case(f"From zarr to zarr on one worker: {layout}", between_stores)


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


class _Products(NamedTuple):
    a: Any
    b: Any
    is_masked: bool
    own: dict[
        str, tuple[Callable[..., Any], float]
    ]  # each with the share of 512 x 512 that it moves


def _scores(q: Any, k: Any) -> _Products:
    call = partial(masked_matmul, q, k, _FIXED)
    return _Products(
        q, k, True, {"blocks": (partial(call, layout="blocks"), _KEPT.mean()), "dense": (call, 1)}
    )


def _weighted_values(q: Any, k: Any) -> _Products:
    p, held = (masked_matmul(q, k, _FIXED, layout=layout) for layout in ("dense", "blocks"))
    v = k.swapaxes(1, 2).copy(order="C")
    own = {
        "dense P": (partial(masked_matmul, p, v, a_mask=_FIXED), _KEPT.mean()),
        "P in blocks": (partial(masked_matmul, held, v), _KEPT.mean()),
    }
    return _Products(p, v, False, dict(own))


def _all_scores(q: Any, k: Any) -> _Products:
    return _Products(q, k, False, {"dense": (partial(masked_matmul, q, k, {"pattern": "full"}), 1)})


def _on_the_device(table: Table, q: Any, k: Any, products: Callable[[Any, Any], _Products]) -> None:
    import cupy

    (a, b, is_masked, own), kept = products(cupy.asarray(q), cupy.asarray(k)), cupy.asarray(_KEPT)
    arm = Arm("", _checker(a, b, _KEPT if is_masked else True), _ALLOWED, wait=synchronise)
    bandwidth, suffix = copy_bandwidth(), " and masking" if is_masked else ""
    table.conclude(f"A copy, which sets the memory floor, moves {bandwidth / 1e9:,.0f} GB/s.")
    for name, (call, share) in own.items():
        moved = q.nbytes + k.nbytes + share * q.itemsize * len(q) * _KEPT.size
        each = replace(
            arm, figures=partial(_over, {"% of the floor's speed": 100 * moved / bandwidth})
        )
        table.time(
            replace(each, name=f"gpuflow, {name}"), partial(call, check_finite=False), _TOGETHER
        )
        table.time(replace(each, name=f"gpuflow, {name}, checked"), call, _TOGETHER)
    peers = {f"CuPy matmul{suffix}": lambda: _masked(a @ b, kept) if is_masked else a @ b}
    if is_masked:
        whole = partial(masked_matmul, a, b, check_finite=False)
        peers["gpuflow, not split, and masking"] = lambda: _masked(whole(), kept)
    if table.has("torch"):
        import torch

        x, y, hidden = map(torch.from_dlpack, (a, b, ~kept))
        peers[f"PyTorch bmm{suffix}"] = lambda: (
            (x @ y).masked_fill_(hidden, 0) if is_masked else x @ y
        )
    for name, peer in peers.items():
        table.time(replace(arm, name=name), peer, _TOGETHER)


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

"""Attention and its gradients against PyTorch's fused kernels, and against NumPy."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.cpu.cores import cpu_cores
from gpuflow.bench.harness.machine import on_host, synchronise
from gpuflow.bench.harness.table import Arm, Case, Table
from gpuflow.linalg import attention

# The weights are rounded to the type before the second product, by every arm.
_ALLOWED = {"float32": 4e-6, "float16": 2e-3, "bfloat16": 2e-2}
_TOGETHER = 10


class Setting(NamedTuple):
    name: str
    shape: tuple[int, int, int, int]
    mask: dict[str, Any]
    keeps: Callable[[Any, Any], Any]  # the same mask, of a row and a column

    @property
    def title(self) -> str:
        return f"{self.name}, {' x '.join(map(str, self.shape))}"

    def kept(self) -> np.ndarray:
        positions = np.arange(self.shape[2])
        return np.asarray(self.keeps(positions[:, None], positions))


_SETTINGS = (
    Setting(
        "fixed",
        (64, 16, 512, 64),
        {"pattern": "fixed", "block": 16, "local": 4, "global": 1},
        lambda row, column: (row // 64 == column // 64) | (column % 64 >= 48),
    ),
    Setting(
        "causal window of 256",
        (4, 16, 8192, 64),
        {"pattern": "band", "before": 255, "after": 0},
        lambda row, column: (column <= row) & (row - column < 256),
    ),
    Setting(
        "causal",
        (4, 16, 2048, 128),
        {"pattern": "band", "after": 0},
        lambda row, column: column <= row,
    ),
)


def cases(table: Table) -> Iterator[Case]:
    for setting in _SETTINGS:
        if table.quick:
            setting = setting._replace(shape=(1, 2, 320, 64))
        yield Case(f"On the CPU: float32, {setting.title}", partial(_on_the_cpu, table, setting))
        for dtype in _ALLOWED:
            for trains, words in enumerate(("On the device", "With the backward pass")):
                measure = partial(_on_the_device, table, setting, dtype, bool(trains))
                yield Case(f"{words}: {dtype}, {setting.title}", measure, ("cupy", "torch"))
    memory = partial(_memory, table, (320,) if table.quick else (8192, 81920))
    yield Case("Memory of a training step under a window", memory, ("cupy", "torch"))


def _by_numpy(q: np.ndarray, k: np.ndarray, v: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """For one matrix."""
    scores = np.where(kept, q @ k.T / q.shape[1] ** 0.5, -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(weights @ v / weights.sum(axis=1, keepdims=True))


def _checker(stacks: list[Any], kept: np.ndarray) -> Callable[[Any], float]:
    """The error of the first matrix, relative to its largest entry."""

    def first(stack: Any) -> np.ndarray:
        matrix = stack[0, 0]
        return on_host(matrix.detach().double() if hasattr(matrix, "double") else matrix).astype(
            float
        )

    q, k, v = map(first, stacks)
    expected = _by_numpy(q, k, v, kept)
    return lambda found: float(abs(first(found) - expected).max() / abs(expected).max())


def _on_the_cpu(table: Table, setting: Setting) -> None:
    stacks, kept = (
        list(np.random.default_rng(0).standard_normal((3, *setting.shape), "f")),
        setting.kept(),
    )
    arm = Arm("gpuflow", _checker(stacks, kept), _ALLOWED["float32"], cpu_cores())
    table.time(arm, partial(attention, stacks[0], stacks[1], stacks[2], setting.mask))
    q, k, v = (x.reshape(-1, *x.shape[2:]) for x in stacks)

    def loop(count: int) -> np.ndarray:
        return np.array([[_by_numpy(q[i], k[i], v[i], kept) for i in range(count)]])

    table.time_stack(replace(arm, name="NumPy, a head at a time"), loop, len(q))


def _on_the_device(table: Table, setting: Setting, dtype: str, trains: bool) -> None:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.manual_seed(0)
    *stacks, gradient = torch.randn(4, *setting.shape, dtype=getattr(torch, dtype), device="cuda")
    stacks = [x.clone().requires_grad_(trains) for x in stacks]
    kept, length = setting.kept(), setting.shape[2]
    error = _gradient_checker(stacks, gradient, kept) if trains else _checker(stacks, kept)
    arm = Arm("", error, _ALLOWED[dtype] * (1 + trains), wait=synchronise)
    blocks = create_block_mask(lambda b, h, i, j: setting.keeps(i, j), None, None, length, length)
    # Given a Boolean mask, the fused call would convert it each time.
    added = torch.where(torch.from_numpy(kept).cuda(), 0, -np.inf).to(stacks[0].dtype)
    hiding = {"is_causal": True} if setting.name == "causal" else {"attn_mask": added}
    fused = torch.nn.functional.scaled_dot_product_attention
    torch.compiler.reset()  # it compiles one function for only so many shapes and types
    calls = {
        "gpuflow": partial(attention, mask=setting.mask),
        "PyTorch's fused call": partial(fused, **hiding),
        "Compiled FlexAttention": partial(
            torch.compile(flex_attention, dynamic=False), block_mask=blocks
        ),
    }
    for name, call in calls.items():
        if trains:
            table.time(replace(arm, name=name), partial(_step, call, stacks, gradient), _TOGETHER)
        else:
            table.time(replace(arm, name=name), partial(call, *stacks), _TOGETHER)
    if not trains:  # like its peers, it then checks nothing and does not wait
        in_training = partial(calls["gpuflow"], *(x.requires_grad_() for x in stacks))
        table.time(replace(arm, name="gpuflow, as in training"), in_training, _TOGETHER)


def _step(call: Callable[..., Any], stacks: list[Any], gradient: Any) -> Any:
    import torch

    return torch.autograd.grad(call(*stacks), stacks, gradient)


def _gradient_checker(stacks: list[Any], gradient: Any, kept: np.ndarray) -> Callable[[Any], float]:
    """The largest relative error in the first matrix's gradients, against dense float64 ones."""
    import torch

    q, k, v = first = [x[0, 0].detach().double().requires_grad_() for x in stacks]
    scores = (q @ k.T / q.shape[1] ** 0.5).masked_fill(torch.from_numpy(~kept).cuda(), -np.inf)
    expected = torch.autograd.grad(scores.softmax(1) @ v, first, gradient[0, 0].double())
    return lambda found: max(
        float(abs(x[0, 0] - y).max() / abs(y).max()) for x, y in zip(found, expected, strict=True)
    )


def _memory(table: Table, lengths: tuple[int, ...]) -> None:
    """PyTorch holds the stacks and their gradients, and CuPy the work list and the scratch."""
    import cupy
    import torch

    pool, window = cupy.get_default_memory_pool(), partial(attention, mask=_SETTINGS[1].mask)
    for length in lengths:
        pool.free_all_blocks()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() + pool.total_bytes()
        shape = 1, 16, length, 64
        *stacks, gradient = (torch.randn(shape, dtype=torch.half, device="cuda") for _ in range(4))
        _step(window, [x.requires_grad_() for x in stacks], gradient)
        peak = torch.cuda.max_memory_allocated() + pool.total_bytes() - before
        table.conclude(f"{length:,} tokens take {peak / 1e6:,.0f} MB, with the stacks themselves")
        del stacks, gradient

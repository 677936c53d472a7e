"""A training step of attention, from tensors on a GPU straight to its kernels.

On a fast card the three kernels take less time than wrapping their fourteen tensors as arrays.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpuflow.linalg.attending.launches import Pass
from gpuflow.linalg.attending.ready import ready_for
from gpuflow.linalg.masks.frozen import Frozen
from gpuflow.linalg.masks.kinds import TILE
from gpuflow.linalg.resident import ALIGNMENT, Ready, resident

_GRADIENTS = "q_gradient", "k_gradient", "v_gradient"


def summed_in(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


def aligned(x: Tensor) -> Tensor:
    x = x.contiguous()
    return x.clone() if x.data_ptr() % ALIGNMENT else x


def blank_results(q: Tensor, v: Tensor, leading: Sequence[int]) -> tuple[Tensor, Tensor]:
    """For the result and its rows' statistics."""
    padded = (q.shape[-2] + TILE - 1) // TILE * TILE
    statistics = q.new_empty((*leading, 2, padded), dtype=summed_in(q))
    return q.new_empty((*leading, q.shape[-2], v.shape[-1])), statistics


def blank_gradients(gradient: Tensor, stacks: Sequence[Tensor]) -> list[Tensor]:
    """Each result has its own, whichever matrices it shares with others."""
    return [x.new_empty((*gradient.shape[:-2], *x.shape[-2:])) for x in stacks]


class TrainingStep(NamedTuple):
    """Its methods need `on_callers_stream`."""

    forward: Ready
    by_queries: Ready
    by_keys: Ready
    scale: float

    def results(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, statistics = blank_results(q, v, self.forward.shape[:-2])
        tensors = {"q": q, "k": k, "v": v, "out": out, "statistics": statistics}
        self.forward.start(scale=self.scale, **_addresses(tensors))
        return out, statistics

    def gradients(self, *given: Tensor) -> list[Tensor]:
        """From the result's gradient, the result, the statistics, q, k and v."""
        names = "gradient", "out", "statistics", "q", "k", "v"
        tensors = dict(zip(names, map(aligned, given), strict=True))
        found = blank_gradients(given[0], given[3:])
        tensors |= zip(_GRADIENTS, found, strict=True)
        tensors["deltas"] = given[2].new_empty(given[2].numel() // 2)
        addresses = _addresses(tensors)
        self.by_queries.start(scale=self.scale, **addresses)
        self.by_keys.start(scale=self.scale, **addresses)
        return found


def _addresses(tensors: dict[str, Tensor]) -> dict[str, int]:
    return {name: x.data_ptr() for name, x in tensors.items()}


def step_for(q: Tensor, k: Tensor, v: Tensor, mask: Frozen, scale: float) -> TrainingStep | None:
    """For a call without `bias` and `alibi`. None if it must go the general way."""
    if not q.is_cuda or k.shape[-1] != v.shape[-1] or (on_gpu := resident(q, k, v)) is None:
        return None
    forward, by_queries, by_keys = (
        ready_for(on_gpu.signature, mask, scale > 0, which)
        for which in (Pass.FOR_TRAINING, Pass.BY_QUERIES, Pass.BY_KEYS)
    )
    return (
        TrainingStep(forward, by_queries, by_keys, scale)
        if forward and by_queries and by_keys
        else None
    )

"""The entanglement of pure states between tensor factors."""

import math
from collections.abc import Sequence

import numpy as np

from gpuflow.backends.base import Array, Backend
from gpuflow.backends.stacks import dagger
from gpuflow.errors import WorkflowError
from gpuflow.expr.language.values import Value, as_count, as_list
from gpuflow.expr.scalar import Scalar


def some_factors(value: Value, dims: Sequence[int]) -> list[int]:
    """The factors that an expression lists. As in Python, -1 is the last."""
    if (count := len(dims)) == 1:
        raise WorkflowError("the system has a single factor; give its factors' sizes as dims")
    listed = (value,) if isinstance(value, Scalar) else as_list(value, "the factors")
    factors = [as_count(x, "a factor", -count, count - 1) % count for x in listed]
    if len(set(factors)) < len(factors):
        raise WorkflowError(f"a factor is listed twice in {factors}")
    return factors


def entropies(
    states: Array, dims: Sequence[int], factors: Sequence[int], backend: Backend
) -> Array:
    """-tr(ρ ln ρ) (count, k) of unit columns (count, n, k), with ρ their state on the factors."""
    count, size, columns = states.shape
    inside = math.prod(dims[i] for i in factors)
    # The other factors have the same entropy, and the smaller side is the cheaper.
    is_kept = [(i in factors) == (inside**2 <= size) for i in range(len(dims))]
    # Neighbours on one side are merged, since an array can have only so many dimensions.
    runs: list[tuple[bool, int]] = []
    for side, length in zip(is_kept, dims, strict=True):
        runs.append((side, length * (runs.pop()[1] if runs and runs[-1][0] == side else 1)))
    order = sorted(range(len(runs)), key=lambda run: not runs[run][0])
    tensor = states.reshape(count, *(length for _, length in runs), columns)
    matrices = tensor.transpose(0, len(runs) + 1, *(1 + run for run in order))
    matrices = matrices.reshape(count * columns, min(inside, size // inside), -1)
    return _von_neumann(matrices @ dagger(matrices), backend).reshape(count, columns)


def mixed_entropies(
    states: Array, dims: Sequence[int], factors: Sequence[int], backend: Backend
) -> Array:
    """The same (count,) for density matrices (count, n, n)."""
    order = [*factors, *(i for i in range(len(dims)) if i not in factors)]
    inside = math.prod(dims[i] for i in factors)
    places = backend.xp.asarray(
        np.arange(states.shape[1]).reshape(dims).transpose(order).reshape(inside, -1)
    )
    return _von_neumann(states[:, places[:, None], places].sum(axis=3), backend)


def _von_neumann(states: Array, backend: Backend) -> Array:
    weights = (xp := backend.xp).maximum(backend.eigh(states)[0], 1e-300)
    return xp.maximum(-(weights * xp.log(weights)).sum(axis=1), 0.0)

"""Seeded random numbers, drawn exactly as `numpy.random.default_rng(seed)` draws them."""

import math

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Array, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.errors import WorkflowError
from gpuflow.expr import real
from gpuflow.expr.language.values import (
    LARGEST_EXACT_WHOLE,
    Value,
    as_count,
    as_list,
    as_real,
    as_size,
    as_whole,
)
from gpuflow.expr.matrices import Varying, recipe
from gpuflow.expr.operators import Operator
from gpuflow.expr.real import Real
from gpuflow.expr.scalar import Scalar


def uniform(low: Value, high: Value, n: Value, seed: Value) -> Value:
    start = as_real(low, "low")
    return _affine(start, real.subtract(as_real(high, "high"), start), "random", n, seed)


def normal(mean: Value, sigma: Value, n: Value, seed: Value) -> Value:
    return _affine(as_real(mean, "mean"), as_real(sigma, "sigma"), "standard_normal", n, seed)


def uniform_matrix(n: Value, seed: Value) -> Value:
    return Operator.of(_numbers("matrix", (as_size(n),) * 2, seed))


def _affine(offset: Real, scale: Real, method: str, n: Value, seed: Value) -> Value:
    count = as_count(n, "the count of random numbers", 0, limits.LIST_LENGTH)
    drawn = _numbers(method, (count,), seed)
    if isinstance(drawn, Varying):
        entries = [real.entry(drawn, (i,), "real") for i in range(count)]
    elif offset.axes or scale.axes:
        entries = [real.constant(x) for x in drawn]
    else:
        return np.asarray(offset.data + scale.data * drawn)
    return tuple(Scalar(real.add(offset, real.multiply(scale, x))) for x in entries)


def _numbers(method: str, shape: tuple[int, ...], seed: Value) -> Varying | Array:
    parts = (seed,) if isinstance(seed, Scalar) else as_list(seed, "a seed that is not a number")
    if not parts:
        raise WorkflowError("a seed cannot be an empty list")
    seeds = [as_whole(part, "a seed", 0, LARGEST_EXACT_WHOLE) for part in parts]
    if any(part.axes for part in seeds):
        return recipe(_draw, shape, method, shape, *seeds)
    return _draw(CPU, method, shape, *(np.array([part.data]) for part in seeds))[0]


def _draw(backend: Backend, method: str, shape: tuple[int, ...], *seeds: Array) -> Array:
    """The streams are NumPy's, so this runs on the host, once for each distinct seed."""
    rows = np.stack([backend.to_host(part) for part in seeds], axis=1)
    drawn = np.full((len(rows), *shape), math.nan, complex if method == "matrix" else float)
    for row in np.flatnonzero(np.isfinite(rows).all(axis=1)):
        stream = np.random.default_rng(rows[row].astype(np.int64).tolist())
        if method == "matrix":
            drawn[row] = stream.random(shape) + 1j * stream.random(shape)
        else:
            drawn[row] = getattr(stream, method)(shape)
    return backend.xp.asarray(drawn)

"""Seeded matrices, and what holds of their decompositions."""

import numpy as np
from scipy.optimize import linear_sum_assignment

TYPES = ["float32", "float64", "complex64", "complex128"]


def normal(shape, dtype="float64", seed=0):
    generator = np.random.default_rng(seed)
    values = generator.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * generator.standard_normal(shape)
    return values.astype(dtype)


def unitary(shape, dtype="complex128", seed=0):
    return np.linalg.qr(normal(shape, np.result_type(dtype, float), seed))[0].astype(dtype)


def dagger(a):
    return a.conj().swapaxes(-1, -2)


def on_host(a):
    a = a.compute() if hasattr(a, "compute") else a
    return a.get() if hasattr(a, "get") else a


def rounding(dtype):
    return float(np.finfo(dtype).eps)


def unmatched(found, expected):
    """The largest distance between two stacks of multisets, under the best pairing."""
    pairs = zip(*(np.reshape(x, (-1, np.shape(x)[-1])) for x in (found, expected)), strict=True)
    costs = (abs(a[:, None] - b) for a, b in pairs)
    return max(cost[linear_sum_assignment(cost)].max() for cost in costs)


def assert_eigenvectors(a, values, vectors):
    size = np.maximum(abs(a).max(axis=(-2, -1), keepdims=True).astype(float), 1e-300)
    residual = (a / size) @ vectors - vectors * (values[..., None, :] / size)
    bound = 16 * (a.shape[-1] + 4) * rounding(a.dtype)
    assert abs(residual).max() <= bound
    assert abs(np.linalg.norm(vectors, axis=-2) - 1).max() <= bound


def assert_orthonormal(columns):
    gram = dagger(columns).astype(complex) @ columns
    assert abs(gram - np.eye(gram.shape[-1])).max() <= 40 * (gram.shape[-1] + 4) ** 0.5 * rounding(
        columns.dtype
    )


def masked_reference(
    a, b, mask=True, a_mask=True, b_mask=True, transpose_b=False, scale=1, softmax=False
):
    a, b = (np.where(kept, x, 0) * np.float64(1) for x, kept in ((a, a_mask), (b, b_mask)))
    found = scale * (a @ (b.swapaxes(-1, -2) if transpose_b else b))
    if not softmax:
        return np.where(mask, found, 0)
    weights = np.where(mask, np.exp(found - found.max(axis=-1, keepdims=True)), 0)
    return weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1e-300)


def attention_reference(q, k, v, kept=True, scale=None, bias=0, alibi=None):
    q, k, v = (x.astype(float) for x in (q, k, v))
    k, v = (x.repeat(q.shape[-3] // x.shape[-3], -3) if x.ndim > 2 else x for x in (k, v))
    (m, size), n = q.shape[-2:], k.shape[-2]
    scores = q @ k.swapaxes(-1, -2) * (size**-0.5 if scale is None else scale) + bias
    if alibi is not None:
        scores -= np.reshape(alibi, (-1, 1, 1)) * abs(np.arange(n) - np.arange(n - m, n)[:, None])
    scores = np.where(kept, scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(axis=-1, keepdims=True), 1) @ v

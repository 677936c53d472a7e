"""The SVD where only a part is computed, or only a part of the matrix is held."""

import tracemalloc

import dask.array
import numpy as np
import pytest
from matrices import TYPES, assert_orthonormal, dagger, normal, on_host, rounding, unitary

import gpuflow
from gpuflow import linalg
from gpuflow.backends.choice import open_backend
from gpuflow.linalg.dense.svd import singular, streaming


def hard(rows, n, dtype):
    steps, doubles = np.arange(n), np.result_type(dtype, float)
    spectra = [n - steps // 3 + steps * width for width in (0, 1e-12, 1e-7)]
    spectra += [np.ones(n), 0.5**steps, 0.01**steps, steps < 2, steps < 0]
    u, v = unitary((len(spectra), rows, n), doubles), unitary((len(spectra), n, n), doubles, 1)
    return np.concatenate(
        [u * np.array(spectra)[:, None, :] @ v, normal((2, rows, n), dtype)]
    ).astype(dtype)


def assert_leading(a, u, values, vh):
    expected = np.linalg.svd(a.astype(complex), compute_uv=False)
    bound = 8 * (min(a.shape[-2:]) + 4) * rounding(a.dtype) * expected[..., :1]
    assert (u.dtype, values.dtype, vh.dtype) == (a.dtype, a.real.dtype, a.dtype)
    assert (abs(values - expected[..., : values.shape[-1]]) <= bound).all()
    for matrices, left, right in ((a, u, dagger(vh)), (dagger(a), dagger(vh), u)):
        residuals = matrices.astype(complex) @ right - left * values[..., None, :]
        assert (abs(residuals).max(axis=-2) <= bound).all()
        assert_orthonormal(left)


def assert_finds(a, backend, rank):
    with np.errstate(all="ignore"):
        found = singular.solve(backend.xp.asarray(a), backend, rank, vectors=True)
    assert not (found.invalid | found.failed).any()
    assert_leading(a, *map(on_host, (found.u, found.values, found.vh)))


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_few_components(opened, dtype):
    assert_finds(hard(40, 33, dtype), opened, 5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("rows", "n", "rank"), [(64, 64, 64), (256, 256, 256), (300, 256, 10), (700, 600, 10)]
)
def test_sizes_on_a_gpu(rows, n, rank, dtype):
    assert_finds(hard(rows, n, dtype), open_backend("cupy"), rank)


@pytest.fixture
def streams_early(monkeypatch):
    monkeypatch.setattr(streaming, "LEAST_ENTRIES", 100)


@pytest.mark.usefixtures("streams_early")
@pytest.mark.parametrize(("dtype", "is_wide"), [("float64", False), ("complex64", True)])
def test_a_dask_matrix_streams_along_its_longer_side(backend, dtype, is_wide):
    a, xp = hard(700, 4, dtype), open_backend(backend).xp
    lazy = dask.array.from_array(xp.asarray(a), chunks=(5, 30, 2), asarray=False)
    a, lazy = (x.swapaxes(1, 2) if is_wide else x for x in (a, lazy))
    u, values, vh = gpuflow.linalg.svd(lazy, rank=3)
    assert (vh.numblocks[2] if is_wide else u.numblocks[1]) > 1
    assert_leading(a, *map(on_host, dask.compute(u, values, vh)))
    np.testing.assert_allclose(
        on_host(gpuflow.linalg.svdvals(lazy, rank=3)), on_host(values), atol=1e-5
    )


@pytest.mark.usefixtures("streams_early")
def test_streamed_matrices_of_any_scale_and_a_bad_one(backend):
    scales, xp = np.array([1, 1e-290, 1e290, np.nan])[:, None], open_backend(backend).xp
    a = normal((1, 200, 3)) * scales[..., None]
    lazy = dask.array.from_array(xp.asarray(a), chunks=(2, 50, 3), asarray=False)
    values = on_host(gpuflow.linalg.svdvals(lazy, errors="nan"))
    np.testing.assert_allclose(
        values / scales, np.linalg.svdvals(a[0]) * (scales / scales), rtol=1e-13
    )
    with pytest.raises(np.linalg.LinAlgError, match=r"index \[3\] holds NaN or Inf"):
        on_host(gpuflow.linalg.svdvals(lazy))


@pytest.mark.usefixtures("streams_early")
def test_a_streamed_matrix_is_never_held_whole():
    a = dask.array.random.default_rng(0).standard_normal((400_000, 8), chunks=(10_000, 8))
    u = gpuflow.linalg.svd(a, rank=2)[0]
    tracemalloc.start()
    lengths = (u**2).sum(axis=0).compute(scheduler="synchronous")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(lengths, 1)
    assert peak < a.nbytes / 3


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
@pytest.mark.parametrize(("size", "rank"), [(32, 3), (40, 1), (64, 4), (128, 3), (128, 8)])
def test_a_rank_that_cuts_through_repeated_values(size, rank, dtype, backend):
    projector = np.eye(size) - 1 / size
    a, opened = (
        np.stack([projector, np.diag(np.arange(size, 0, -1.0))]).astype(dtype),
        open_backend(backend),
    )
    u, s, vh = map(opened.to_host, linalg.svd(opened.xp.asarray(a), rank=rank))
    bound = 10 * size * np.finfo(dtype).eps
    np.testing.assert_allclose(s, [np.ones(rank), size - np.arange(rank)], rtol=bound)
    np.testing.assert_allclose(u.conj().mT @ u, [np.eye(rank)] * 2, atol=bound)
    np.testing.assert_allclose((a @ vh.conj().mT)[0], u[0], atol=bound)
    w, v = map(opened.to_host, linalg.eigh(opened.xp.asarray(-a), lowest=rank))
    np.testing.assert_allclose(w, -s, rtol=bound)
    np.testing.assert_allclose(v.conj().mT @ v, [np.eye(rank)] * 2, atol=bound)

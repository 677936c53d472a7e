"""The lowest levels of Hermitian matrices, with or without a metric, held against LAPACK."""

from functools import partial

import numpy as np
import pytest
import scipy.linalg
import xarray as xr
from matrices import TYPES, assert_orthonormal, dagger, normal, on_host, rounding, unitary

import gpuflow
from gpuflow.backends.choice import open_backend
from gpuflow.linalg.dense.hermitian import solving


@pytest.fixture(autouse=True)
def _outputs_start_as_nan(monkeypatch):
    """On the host and in the emulator, so that an entry that nothing writes shows."""

    def filled(make, *arguments, **options):
        array = make(*arguments, **options)
        if isinstance(array, np.ndarray) and array.dtype.kind in "fc":
            array.fill(np.nan)
        return array

    for name in ("empty", "empty_like"):
        monkeypatch.setattr(np, name, partial(filled, getattr(np, name)))


def solved(a, backend, count, metrics=None, vectors=True):
    given = (x if x is None else backend.xp.asarray(x) for x in (a, metrics))
    with np.errstate(all="ignore"):
        found = solving.solve(*given, count, vectors, backend)
    return found._replace(values=on_host(found.values), vectors=on_host(found.vectors))


def with_spectra(spectra, dtype, seed=0):
    spectra = np.asarray(spectra, float)
    u = unitary((*spectra.shape, spectra.shape[-1]), np.result_type(dtype, float), seed)
    a = (u * spectra[..., None, :]) @ dagger(u)
    return ((a + dagger(a)) / 2).astype(dtype)


def hard(n, dtype):
    """Clusters of every width, which inverse iteration finds hardest, and matrices that split."""
    steps, chain = np.arange(n), np.eye(n, k=1) + np.eye(n, k=-1)
    clusters = [steps // 3 + steps * width for width in (0, 1e-15, 1e-12, 1e-9, 1e-6, 1e-3)]
    spectra = [*clusters, steps > 0, steps == n - 1, 0.5**steps, -(0.1**steps), np.ones(n)]
    glued = np.diag(abs(steps % 7 - 3)) + chain * np.where(steps % 7 == 6, 1e-9, 1)
    plain = [np.zeros((n, n)), np.eye(n), np.diag(steps % 3), chain, np.tril(glued, -1)]
    plain[-1] = plain[-1] + plain[-1].T + np.diag(glued.diagonal())
    plain.append(np.diag(-abs(steps - n // 2)) + chain)
    a = normal((2, n, n), dtype, seed=n)
    return np.concatenate([with_spectra(spectra, dtype), np.array(plain, dtype), a + dagger(a)])


def assert_lowest(a, backend, count):
    found, expected = solved(a, backend, count), np.linalg.eigvalsh(a.astype(complex))
    bound = 8 * (a.shape[1] + 4) * rounding(a.dtype) * abs(expected).max(axis=1, keepdims=True)
    assert not found.faults
    assert (found.values.dtype, found.vectors.dtype) == (a.real.dtype, a.dtype)
    assert (abs(found.values - expected[:, :count]) <= bound).all()
    residuals = a.astype(complex) @ found.vectors - found.vectors * found.values[:, None, :]
    assert (abs(residuals).max(axis=1) <= bound).all()
    assert_orthonormal(found.vectors)
    alone = solved(a, backend, count, vectors=False)
    assert alone.vectors is None
    assert (abs(alone.values - expected[:, :count]) <= bound).all()


# Both sides of the limit of shared memory in the emulator.
@pytest.mark.parametrize(
    ("n", "count", "dtype"),
    [
        (3, 2, "float64"),
        (12, 12, "complex64"),
        (21, 7, "float32"),
        (21, 7, "complex128"),
        (70, 5, "float64"),
    ],
)
def test_the_lowest_levels_are_orthonormal_in_clusters_too(opened, n, count, dtype):
    assert_lowest(hard(n, dtype), opened, count)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("n", "count"),
    [(8, 8), (33, 33), (64, 64), (64, 1), (100, 100), (130, 40), (300, 300), (700, 10)],
)
def test_sizes_on_a_gpu(n, count, dtype):
    assert_lowest(hard(n, dtype), open_backend("cupy"), count)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_a_lone_large_matrix_on_each_back_end(any_backend, dtype):
    steps = np.arange(90 if any_backend == "numpy" else 520)
    assert_lowest(with_spectra([steps // 3 + 1e-12 * steps], dtype), open_backend(any_backend), 4)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("scale", [1, 1e-15, 1e15])
def test_a_metric(opened, dtype, scale):
    a, metrics = hard(12, dtype)[-3:], with_spectra([np.geomspace(1, 100, 12)] * 3, dtype) * scale
    found = solved(a, opened, 5, metrics)
    a, metrics, vectors = (x.astype(complex) for x in (a, metrics, found.vectors))
    pairs = zip(a, metrics, strict=True)
    expected = np.array([scipy.linalg.eigvalsh(*pair) for pair in pairs])
    bound = 100 * 16 * rounding(dtype)  # the condition number, times a few roundings
    assert abs(found.values - expected[:, :5]).max() <= bound * abs(expected).max()
    assert abs(dagger(vectors) @ metrics @ vectors - np.eye(5)).max() <= bound
    residuals = a @ vectors - metrics @ vectors * found.values[:, None, :]
    assert abs(residuals).max() <= bound * abs(a).max() * abs(vectors).max()


def test_each_fault_is_named_and_spoils_no_other_matrix(opened):
    a, metrics = (np.stack([np.diag(x)] * 7) for x in ([1.0, 2, 3], [1.0, 1, 2]))
    a[1, 0, 0], a[2, 0, 1] = np.nan, 1e-6
    metrics[3, 0, 0], metrics[4, 0, 1], metrics[5, 0, 0] = -1, 1e-6, 1e-9
    found = solved(a, opened, 2, metrics)
    assert {fault: np.flatnonzero(x).tolist() for fault, x in found.faults.items()} == {
        solving.NOT_FINITE: [1],
        solving.NOT_HERMITIAN: [2],
        solving.BAD_METRIC: [3, 4],
        solving.ILL_CONDITIONED: [5],
    }
    assert np.isnan(found.values[1:5]).all()
    assert np.isnan(found.vectors[1:5]).all()
    np.testing.assert_allclose(found.values[[0, 6]], [[1, 1.5]] * 2)


def test_the_functions_return_the_kind_that_they_are_given(kind):
    a, b = hard(6, "float32")[-4:].reshape(2, 2, 6, 6), with_spectra(np.arange(1, 7), "float32")
    values, vectors = gpuflow.linalg.eigh(kind(a), kind(b), lowest=2)
    assert {type(values), type(vectors)} == {type(kind(a))}
    assert (values.shape, vectors.shape, vectors.dtype) == ((2, 2, 2), (2, 2, 6, 2), "float32")
    np.testing.assert_allclose(
        on_host(values)[1, 0], scipy.linalg.eigvalsh(a[1, 0], b)[:2], atol=1e-5
    )
    np.testing.assert_allclose(
        on_host(gpuflow.linalg.eigvalsh(kind(a))), np.linalg.eigvalsh(a), atol=1e-5
    )
    assert on_host(gpuflow.linalg.eigvals(kind(np.array([[2, 1], [0, 1]])))).tolist() == [1, 2]


def test_a_data_array_keeps_its_labels():
    a = xr.DataArray(hard(4, "float64")[-2:], {"k": [0.5, 1.5]}, ["k", "site", "other"])
    values, vectors = gpuflow.linalg.eigh(a, lowest=3)
    assert (values.dims, vectors.dims) == (("k", "level"), ("k", "site", "level"))
    assert values.k.values.tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    "name", ["eigh", "eigvalsh", "eig", "eigvals", "eig_unitary", "svd", "svdvals"]
)
def test_a_bad_matrix_raises_or_gives_nan(kind, name):
    a, function = np.stack([np.eye(5)[::-1]] * 3), getattr(gpuflow.linalg, name)
    a[1, 2, 2] = np.inf

    def results(**options):
        found = function(kind(a), **options)
        return [on_host(x).reshape(3, -1) for x in (found if isinstance(found, tuple) else [found])]

    with pytest.raises(np.linalg.LinAlgError, match=r"index \[1\] holds NaN or Inf"):
        results()
    for x in results(errors="nan"):
        assert np.isnan(x[1]).all()
        assert np.isfinite(x[::2]).all()


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"a": np.tri(3)}, np.linalg.LinAlgError, "is not Hermitian"),
        ({"b": -np.eye(3)}, np.linalg.LinAlgError, "positive definite"),
        ({"b": np.diag([1, 1, 1e-12])}, np.linalg.LinAlgError, "condition number"),
        ({"b": np.eye(2)}, ValueError, r"\(3, 3\) and b has shape \(2, 2\)"),
        ({"lowest": 4}, ValueError, "lowest must be from 1 to 3"),
        ({"errors": "ignore"}, ValueError, "errors"),
    ],
)
def test_what_is_refused(arguments, error, cause):
    with pytest.raises(error, match=cause):
        gpuflow.linalg.eigh(**{"a": np.eye(3)} | arguments)

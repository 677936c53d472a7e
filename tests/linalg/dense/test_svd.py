"""The batched SVD, held against LAPACK in double precision and against its own residuals."""

import dask.array
import numpy as np
import pytest
from matrices import TYPES, assert_orthonormal, dagger, normal, on_host, rounding, unitary

import gpuflow
from gpuflow.backends.choice import open_backend
from gpuflow.backends.cpu.backend import CPU, NumpyBackend, lapack_svd
from gpuflow.backends.cuda import augmented
from gpuflow.linalg.dense.hermitian import tridiagonal
from gpuflow.linalg.dense.svd import singular, svd_kernel


def solved(a, backend, vectors=True, rank=None):
    with np.errstate(all="ignore"):
        found = singular.solve(backend.xp.asarray(a), backend, rank or min(a.shape[1:]), vectors)
    return singular.SingularTriplets(*(None if x is None else on_host(x) for x in found))


def assert_factors(a, values, u=None, vh=None):
    """Single precision is held to two roundings. In double precision the reference errs too."""
    doubles, rank = a.astype(np.result_type(a.dtype, float)), values.shape[-1]
    expected = np.linalg.svdvals(doubles)
    norm = np.maximum(expected[..., :1], np.finfo(a.dtype).tiny)
    is_single = rounding(a.dtype) > 1e-10
    bound = rounding(a.dtype) * (2 if is_single else 16 + 5 * max(a.shape[-2:]) ** 0.5)
    assert values.dtype == np.finfo(a.dtype).dtype
    # On a cluster, LAPACK's values with and without vectors differ by up to 100 roundings.
    references = expected, np.linalg.svd(doubles, full_matrices=False)[1]
    errors = [abs((values - x[..., :rank]) / norm).max(axis=-1) for x in references]
    assert np.minimum(*errors).max() <= bound
    assert (values >= 0).all()
    assert (np.diff(values) <= 0).all()
    if u is not None:
        assert u.dtype == vh.dtype == a.dtype
        scaled, values = doubles / norm[..., None], (values / norm)[..., None, :]
        assert abs(scaled @ dagger(vh) - u * values).max() <= 2 * bound
        assert abs(dagger(scaled) @ u - dagger(vh) * values).max() <= 2 * bound
        assert_orthonormal(u)
        assert_orthonormal(dagger(vh))


def assert_solves(a, backend, rank=None, vectors=(False, True)):
    for wanted in vectors:
        found = solved(a, backend, wanted, rank)
        assert not found.invalid.any()
        assert not found.failed.any()
        assert found.values.shape == (len(a), rank or min(a.shape[1:]))
        assert_factors(a, *found[:3])


def awkward(shape, dtype):
    wide, n = np.result_type(dtype, float), min(shape)
    u, v = (unitary((length, n), wide, seed) for seed, length in enumerate(shape))
    spectra = [
        np.logspace(0, -5, n),
        np.logspace(0, -20, n),
        np.ones(n),
        1 + 3 * rounding(dtype) * np.arange(n),
        np.where(np.arange(n) < n / 2, 1, 1e-7),
        np.arange(n) < 2,
    ]
    a, huge = normal(shape, wide, seed=n), float(np.finfo(dtype).max) / 16 / max(shape)
    cases = [
        a,
        np.zeros(shape),
        np.ones(shape),
        np.eye(*shape),
        np.eye(*shape, k=1),
        np.eye(*shape, k=1) + 0.1 * np.eye(*shape),
        np.eye(*shape) * np.arange(shape[1]),
        a * np.logspace(-15, 0, shape[1]),
        a * (abs(a) > 2),
        a * huge,
        a / huge,
        *((u * values) @ dagger(v) for values in spectra),
    ]
    return np.array(cases).astype(dtype)


# Both sides of a team's sizes, of the fused Gram matrix, and of shared memory in the emulator.
SHAPES = [(1, 1), (7, 1), (2, 3), (8, 8), (17, 9), (32, 32), (33, 40), (70, 12)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_random_and_awkward_matrices(opened, shape, dtype):
    assert_solves(awkward(shape, dtype), opened)


@pytest.mark.parametrize("shape", [(5, 5), (513, 12), (57, 60)], ids=str)
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_the_other_two_types(opened, shape, dtype):
    assert_solves(awkward(shape, dtype)[[0, 4, 11, 12]], opened)


def test_teams_that_share_a_gram_matrix(opened):
    assert_solves(awkward((131, 131), "float32")[[0, 12]], opened, vectors=[False])


# Both sides of shared memory on a large GPU, and of each kernel's largest size.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("n", "dtype"),
    [(n, "float32") for n in (16, 97, 167, 168, 600)]
    + [(n, "complex64") for n in (118, 119)]
    + [(n, "float64") for n in (118, 119, 167, 168, 512, 513)]
    + [(300, "complex128")],
)
def test_sizes_on_a_gpu(n, dtype):
    assert_solves(awkward((n, n), dtype), open_backend("cupy"))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [tridiagonal.LARGEST, tridiagonal.LARGEST + 1])
def test_the_largest_gram_kernel(n):
    a = normal((1, n, n), "float32").repeat(2, 0)
    expected = np.linalg.eigvalsh(a[0].T.astype(float) @ a[0])[::-1] ** 0.5
    values = solved(a, open_backend("cupy"), vectors=False).values
    assert abs(values - expected).max() <= 2 * rounding("float32") * expected[0]


@pytest.mark.gpu
@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize(("shape", "dtype"), [((150, 150), "float64"), ((3000, 20), "complex128")])
def test_both_double_precision_solvers(monkeypatch, is_own, shape, dtype):
    monkeypatch.setattr(svd_kernel, "is_fastest", lambda *_: is_own)
    monkeypatch.setattr(singular, "lapack_svd", None if is_own else lapack_svd)
    assert_solves(awkward(shape, dtype), open_backend("cupy"))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shape", [(4, 6), (180, 170)], ids=str)
def test_each_type_on_each_back_end(any_backend, dtype, shape):
    assert_solves(awkward(shape, dtype)[[0, 1, 11, 12]], open_backend(any_backend))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("shape", [(1, 1), (12, 12), (30, 7)], ids=str)
def test_an_svd_from_a_hermitian_eigensolver(shape, dtype):
    class ByEigh(NumpyBackend):
        def svd(self, matrices, vectors):
            return augmented.svd(matrices, vectors, self.eigh, np)

    assert_solves(awkward(shape, dtype), ByEigh())


@pytest.mark.parametrize("shape", [(70, 12), (33, 40)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_rank_keeps_the_largest(opened, shape, dtype):
    assert_solves(awkward(shape, dtype), opened, rank=3)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_clustered_values_do_not_drift(opened, dtype):
    values = solved(unitary((1, 32, 32), dtype), opened).values
    assert abs(values - 1).max() <= 8 * rounding(dtype)


def test_small_single_precision_values_keep_their_own_digits(opened):
    values = np.float32([[4, 1, 0.3, 1e-3, 0]])
    assert (solved(np.eye(8, 5, dtype="f")[None] * values, opened, False).values == values).all()


@pytest.mark.parametrize("vectors", [False, True])
@pytest.mark.parametrize("shape", [(8, 8), (70, 12)], ids=str)
def test_subnormal_numbers_are_not_flushed(opened, shape, vectors):
    a = (np.eye(*shape) * 2.0**-149 * np.arange(shape[1], 0, -1)).astype("float32")[None]
    values = solved(a, opened, vectors).values[0].astype(float)
    assert (values * 2.0**149).tolist() == list(range(shape[1], 0, -1))


@pytest.mark.parametrize("vectors", [False, True])
@pytest.mark.parametrize("shape", [(8, 8), (70, 12), (33, 40)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_bad_matrix_spoils_no_other(opened, shape, dtype, vectors):
    a = normal((7, *shape), dtype)
    a[1, 0, 1], a[3, -1, -1], a[5] = np.nan, -np.inf, np.finfo(dtype).max
    found = solved(a, opened, vectors)
    assert (found.invalid.tolist(), found.failed.any()) == ([False, True] * 3 + [False], False)
    factors = [x for x in found[:3] if x is not None]
    assert all(np.isnan(x[1::2]).all() for x in factors)
    assert_factors(a[::2], *(x[::2] for x in factors))


def test_a_matrix_that_lapack_gives_up_on_is_flagged_alone(monkeypatch):
    def fails_on_sevens(a, svd=np.linalg.svd, **options):
        if (a == 7).any():
            raise np.linalg.LinAlgError
        return svd(a, **options)

    a = normal((5, 3, 3))
    a[3, 0, 0] = 7
    monkeypatch.setattr(np.linalg, "svd", fails_on_sevens)
    found = solved(a, CPU)
    assert (found.failed.tolist(), found.invalid.any()) == ([0, 0, 0, 1, 0], False)
    assert np.isnan(found.values).any(axis=1).tolist() == found.failed.tolist()
    with pytest.raises(np.linalg.LinAlgError, match=r"index \[3\] did not converge"):
        gpuflow.linalg.svd(a)


def test_the_functions_return_the_kind_that_they_are_given(kind):
    a = normal((3, 2, 4, 6), "complex64")
    found = (*gpuflow.linalg.svd(kind(a)), gpuflow.linalg.svdvals(kind(a), rank=2))
    assert {type(x) for x in found} == {type(kind(a))}
    assert [x.shape[2:] for x in found] == [(4, 4), (4,), (4, 6), (2,)]
    u, values, vh, largest = map(on_host, found)
    assert_factors(a, values, u, vh)
    assert_factors(a, largest)
    assert on_host(gpuflow.linalg.svdvals(kind(np.array([[0, -2], [1, 0]])))).tolist() == [2, 1]


def test_the_functions_leave_their_input_alone(kind):
    a = normal((3, 4, 4))
    a[1] *= 1e300
    given = kind(a.copy())
    on_host(gpuflow.linalg.svd(given)[0])
    assert (on_host(given) == a).all()


def test_the_functions_name_a_bad_matrix(kind):
    a = normal((3, 4, 2, 2), "float32")
    a[2, 1] = 3e38
    with pytest.raises(np.linalg.LinAlgError, match=r"\[2, 1\] has singular values beyond"):
        on_host(gpuflow.linalg.svdvals(kind(a)))
    a[2, 1, 0, 0] = np.nan
    with pytest.raises(np.linalg.LinAlgError, match=r"index \[2, 1\] holds NaN or Inf"):
        on_host(gpuflow.linalg.svd(kind(a))[0])


@pytest.mark.parametrize("rank", [0, 3])
def test_a_rank_out_of_range_is_refused(rank):
    with pytest.raises(ValueError, match="rank must be from 1 to 2"):
        gpuflow.linalg.svd(np.ones((5, 2)), rank=rank)


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 4)])
def test_empty_stacks(shape):
    expected = np.linalg.svd(np.zeros(shape), full_matrices=False)
    assert [x.shape for x in gpuflow.linalg.svd(np.zeros(shape))] == [x.shape for x in expected]


def test_a_dask_array_stays_lazy():
    def never(block):
        raise AssertionError("computed")

    a = dask.array.zeros((6, 5, 3), chunks=2).map_blocks(never, meta=np.empty((0, 0, 0)))
    assert [x.shape for x in gpuflow.linalg.svd(a)] == [(6, 5, 3), (6, 3), (6, 3, 3)]


@pytest.mark.parametrize("shape", [(70_000, 4, 6), (40_000, 70, 5)], ids=str)
def test_long_batches(backend, shape):
    a, xp = normal(shape, "float32"), open_backend(backend).xp
    assert_factors(a, on_host(gpuflow.linalg.svdvals(xp.asarray(a))))
    u, values, vh = map(on_host, gpuflow.linalg.svd(xp.asarray(a)))
    assert_factors(a, values, u, vh)

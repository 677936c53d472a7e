"""The batched eigensolvers, held against their residuals and against LAPACK."""

import dask.array
import numpy as np
import pytest
from matrices import (
    TYPES,
    assert_eigenvectors,
    assert_orthonormal,
    dagger,
    normal,
    on_host,
    rounding,
    unitary,
    unmatched,
)

import gpuflow
from gpuflow.backends.choice import open_backend
from gpuflow.backends.cpu.backend import NumpyBackend
from gpuflow.linalg.dense.eig import eigen, routes
from gpuflow.linalg.dense.eig.unitary import eig_unitary
from gpuflow.linalg.dense.hermitian import solving


def solved(a, backend, structure="general", left=True, right=True):
    with np.errstate(all="ignore"):
        if structure == "hermitian":
            w, v, faults, *_ = solving.solve(backend.xp.asarray(a), None, a.shape[1], True, backend)
            failed = faults.pop(solving.NOT_CONVERGED, none := np.zeros(len(a), bool))
            found = w, v, v, sum(faults.values(), none), failed, None
        else:
            found = eigen.solve(backend.xp.asarray(a), backend, structure, left, right)
    return eigen.Eigenpairs(*(None if x is None else on_host(x) for x in found))


def assert_solves(a, backend, structure="general", left=True):
    found = solved(a, backend, structure, left)
    assert not found.invalid.any()
    assert not found.failed.any()
    assert_eigenvectors(a, found.values, found.right)
    if left:
        assert_eigenvectors(dagger(a), found.values.conj(), found.left)
    return found


def awkward(n, dtype):
    a, generator = normal((8, n, n), dtype, seed=n), np.random.default_rng(n)
    scales = 10.0 ** generator.uniform(-6, 6, n)
    companion = np.eye(n, k=-1)
    companion[0] = -np.poly(np.arange(1, n + 1) / n)[1:]
    cases = [
        np.roll(np.eye(n), 1, axis=0),
        np.zeros((n, n)),
        np.ones((n, n)),
        np.eye(n) + np.eye(n, k=1),
        np.eye(n, k=-1),
        np.eye(n, k=1) - np.eye(n, k=-1),
        np.eye(n, k=1) + 1e-30 * np.eye(n, k=1 - n),
        companion,
        np.tril(a[0]),
        a[1] * scales / scales[:, None],
        a[2] * scales,
        a[3] * (generator.random((n, n)) < 2 / n),
        a[4] - a[4].T,
        np.triu(a[5], -1) * 10.0 ** -np.abs(generator.normal(0, 5, (n, n))),
        a[6][:, :1] @ a[6][:1],
        np.kron(np.eye(n), a[7][:2, :2])[:n, :n],
    ]
    return np.array(cases).astype(dtype)


# Both sides of the limits of a team's size, and of shared memory in the emulator.
@pytest.mark.parametrize("n", [1, 2, 3, 8, 9, 17, 32, 33, 56])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_random_and_awkward_matrices(opened, n, dtype):
    a = normal((5, n, n), dtype)
    assert unmatched(assert_solves(a, opened).values, np.linalg.eigvals(a)) < 1e-11
    assert_solves(awkward(n, dtype), opened)


def test_values_of_real_matrices_that_shared_memory_holds_only_as_real(opened):
    n = 56 if opened.xp is np else 144
    a = normal((4, n, n), "float64")
    a = np.array([a[0], a[1] + a[1].T, a[2] - a[2].T, np.triu(a[3]), np.roll(np.eye(n), 1, axis=0)])
    values = solved(a, opened, left=False, right=False).values
    assert unmatched(values, np.linalg.eigvals(a)) < 1e-10


def assert_solves_hermitian(n, dtype, backend):
    a = awkward(n, dtype)
    wilkinson = np.diag(abs(np.arange(n) - n // 2)) + np.eye(n, k=1) + np.eye(n, k=-1)
    a = np.concatenate([a + dagger(a), a @ dagger(a), wilkinson[None], normal((1, n, n), dtype)])
    a[-1] += dagger(a[-1])
    found, expected = assert_solves(a, backend, "hermitian", left=False), np.linalg.eigvalsh(a)
    assert_orthonormal(found.right)
    norms = abs(expected).max(axis=1, keepdims=True)
    assert (abs(found.values - expected) <= 4 * (n + 4) * rounding(dtype) * norms).all()


@pytest.mark.parametrize("n", [5, 8, 20, 33])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_awkward_hermitian_matrices(opened, n, dtype):
    assert_solves_hermitian(n, dtype, opened)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [4, 32, 64, 65, 97, 200])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_hermitian_sizes_on_a_gpu(n, dtype):
    assert_solves_hermitian(n, dtype, open_backend("cupy"))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_hermitian_solver_itself_takes_any_scale_and_bad_matrices(opened, dtype):
    a, scales = normal((1, 8, 8), dtype), np.array([1, 1e300, 1e-290, np.nan, 1, 1])[:, None]
    a = (a + dagger(a)) * scales[..., None]
    a[4, 2, 2] = np.inf
    values, vectors = map(on_host, opened.eigh(opened.xp.asarray(a)))
    assert (
        np.isnan(values).all(axis=1).tolist()
        == np.isnan(vectors).all(axis=(1, 2)).tolist()
        == [0, 0, 0, 1, 1, 0]
    )
    np.testing.assert_allclose((values / scales)[[1, 2, 5]], values[[0, 0, 0]], atol=1e-13)


@pytest.mark.parametrize(("n", "symmetric"), [(2, True), (20, True), (20, False), (33, False)])
def test_unitary_values_alone_come_with_the_same_error(opened, n, symmetric):
    u = unitary((4, n, n))
    u = u @ u.swapaxes(1, 2) if symmetric else u
    u[1] += 1e-3 * np.eye(n)[::-1]  # not unitary, so that its error is well above rounding
    u[2] = np.nan
    with np.errstate(all="ignore"):
        found, expected = (
            eig_unitary(x.xp.asarray(u), x, accuracy=1, vectors=False, symmetric=symmetric)
            for x in (opened, NumpyBackend())
        )
    np.testing.assert_allclose(on_host(found.values), expected.values, atol=1e-11)
    np.testing.assert_allclose(on_host(found.error), expected.error, rtol=1e-6, atol=1e-20)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [16, 17, 64, 65, 117, 118, 119, 120, 128, 129, 300])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_sizes_on_a_gpu(n, dtype):
    a, backend = normal((7, n, n), dtype), open_backend("cupy")
    assert unmatched(assert_solves(a, backend).values, np.linalg.eigvals(a)) < 1e-10
    assert_solves(awkward(n, dtype), backend)


@pytest.mark.gpu
@pytest.mark.parametrize(("left", "solver"), [(False, "cuSOLVER"), (True, "LAPACK")])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_the_libraries_that_take_large_matrices(monkeypatch, left, solver, dtype):
    monkeypatch.setattr(routes, "fastest", lambda *_: solver)
    a, backend = normal((2, 40, 40), dtype), open_backend("cupy")
    values = assert_solves(a, backend, left=left).values
    assert unmatched(solved(a, backend, left=False, right=False).values, values) < 1e-4


@pytest.mark.parametrize(
    ("count", "n", "left", "solver"),
    [
        (1, 128, False, routes.KERNEL),
        (500, 1024, True, routes.KERNEL),
        (500, 1025, False, routes.LAPACK),
        (1, 1024, False, routes.XGEEV),
        (1, 1024, True, routes.LAPACK),
    ],
)
def test_a_gpu_worker_chooses_a_solver_that_can_do_the_job(count, n, left, solver):
    assert routes.fastest(count, n, left, cores=16) == solver


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("n", [3, 140])  # MAGMA leaves small matrices to LAPACK
def test_each_type_on_each_back_end(any_backend, dtype, n):
    backend, a = open_backend(any_backend), normal((2, n, n), dtype)
    found = assert_solves(a, backend)
    assert found.values.dtype == found.left.dtype == np.result_type(dtype, np.complex64)
    assert unmatched(found.values, np.linalg.eigvals(a.astype(complex))) < 1e4 * rounding(dtype)
    found = assert_solves(a + dagger(a), backend, "hermitian")
    assert (found.values.dtype, found.right.dtype) == (np.finfo(dtype).dtype, dtype)
    assert_orthonormal(found.right)
    assert_orthonormal(assert_solves(unitary(a.shape, dtype), backend, "unitary").right)


@pytest.mark.parametrize(("dtype", "exponent"), [("float32", 36), ("complex128", 300)])
def test_huge_and_tiny_matrices(opened, dtype, exponent):
    a, scales = normal((1, 8, 8), dtype), 10.0 ** np.array([-exponent, 0, exponent])[:, None]
    values = assert_solves((a * scales[:, None]).astype(dtype), opened).values / scales
    np.testing.assert_allclose(values, values[[1, 1, 1]], atol=100 * rounding(dtype))
    values = solved(((a + dagger(a)) * scales[:, None]).astype(dtype), opened, "hermitian").values
    np.testing.assert_allclose(values / scales, values[[1, 1, 1]], atol=100 * rounding(dtype))


@pytest.mark.parametrize("structure", ["general", "hermitian"])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_subnormal_single_precision_numbers_are_not_flushed(opened, structure, dtype):
    unit = 2.0**-149
    a = (np.array([[[1000, 3000], [3000, 1000]]]) * unit).astype(dtype)
    assert (solved(a, opened, structure).values.astype(complex) / unit).tolist() == [[-2000, 4000]]


def test_balancing_recovers_a_badly_scaled_spectrum(opened):
    a, scales = normal((4, 8, 8)), 10.0 ** np.linspace(-20, 20, 8)
    values = solved(a * scales / scales[:, None], opened, left=False, right=False).values
    assert unmatched(values, np.linalg.eigvals(a)) < 1e-12


def test_a_permuted_triangle_has_exact_eigenvalues(opened):
    a, order = np.triu(normal((1, 9, 9))), np.random.default_rng(0).permutation(9)
    assert (solved(a[:, order][:, :, order], opened).values[0] == np.sort(a[0].diagonal())).all()


def test_a_real_matrix_has_exact_pairs_in_order(opened):
    found = solved(normal((20, 9, 9)), opened)
    assert (found.values == np.sort(found.values.conj())).all()
    assert not found.right.swapaxes(1, 2)[found.values.imag == 0].imag.any()


def test_ties_within_rounding_go_by_imaginary_part(opened):
    a = normal((4, 8, 8), "complex128")
    assert (np.diff(solved(a - dagger(a) + np.eye(8), opened).values.imag) > 0).all()


@pytest.mark.parametrize("structure", ["general", "hermitian", "unitary"])
def test_a_bad_matrix_spoils_no_other(opened, structure):
    a = np.stack([np.eye(3)[::-1]] * 5)
    a[1, 0, 1], a[3, 2, 2] = np.nan, -np.inf
    found = solved(a, opened, structure)
    assert found.invalid.tolist() == [False, True, False, True, False]
    assert np.isnan(found.values[1::2]).all()
    assert np.isnan(found.right[1::2]).all()
    np.testing.assert_allclose(found.values[::2], [[-1, 1, 1]] * 3, atol=1e-14)


def test_degenerate_unitary_matrices_have_orthonormal_vectors(opened):
    fourier = np.fft.fft(np.eye(12))[None] / 12**0.5
    for dtype in ("complex64", "complex128"):
        assert_orthonormal(assert_solves(fourier.astype(dtype), opened, "unitary").right)


class GivesUp(NumpyBackend):
    """On the matrices whose trace is 7, for so many calls."""

    def __init__(self, calls):
        self.calls = calls

    def eig(self, matrices, left, right):
        found = super().eig(matrices, left, right)
        if (calls := self.calls) > 0:
            found.values[np.isclose(matrices.trace(0, 1, 2), 7)] = np.nan
        self.calls = calls - 1
        return found


def test_a_failure_is_tried_again_and_then_flagged():
    a = np.array([[[1.0, 2], [3, 4]], [[3, 1], [2, 4]]])
    assert_solves(a, GivesUp(1))
    found = solved(a, GivesUp(2))
    assert (found.failed.tolist(), found.invalid.any()) == ([False, True], False)


def test_the_functions_return_the_kind_that_they_are_given(kind):
    a = normal((3, 2, 4, 4), "float32")
    found = gpuflow.linalg.eig(kind(a), left=True)
    assert {type(x) for x in found} == {type(kind(a))}
    assert [x.dtype for x in found] == ["complex64"] * 3
    values, left, right = map(on_host, found)
    assert_eigenvectors(a, values, right)
    assert_eigenvectors(dagger(a), values.conj(), left)
    assert unmatched(on_host(gpuflow.linalg.eig(kind(a), right=False)), values) < 1e-5
    u = unitary((5, 5))
    values, vectors = map(on_host, gpuflow.linalg.eig_unitary(kind(u)))
    assert_eigenvectors(u, values, vectors)
    values, _ = gpuflow.linalg.eig(kind(np.array([[2, 1], [0, 1]])))
    assert on_host(values).tolist() == [1, 2]


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0)])
def test_empty_stacks(shape):
    values, vectors = gpuflow.linalg.eig(np.zeros(shape))
    assert (values.shape, vectors.shape) == (shape[:2], shape)


def test_the_functions_name_a_bad_matrix(kind):
    a = unitary((3, 4, 2, 2))
    a[2, 3] *= 1.001
    with pytest.raises(np.linalg.LinAlgError, match=r"index \[2, 3\] is not unitary"):
        on_host(gpuflow.linalg.eig_unitary(kind(a))[0])
    a[2, 3, 0, 0] = np.inf
    with pytest.raises(np.linalg.LinAlgError, match=r"index \[2, 3\] holds NaN or Inf"):
        on_host(gpuflow.linalg.eig(kind(a))[0])


@pytest.mark.parametrize(
    ("a", "error", "cause"),
    [
        (np.zeros(3), ValueError, "at least two dimensions"),
        (np.zeros((2, 3)), ValueError, r"square matrices, but has shape \(2, 3\)"),
        (np.array([["a"]]), TypeError, "must hold numbers"),
    ],
)
def test_the_functions_refuse_other_arrays(a, error, cause):
    with pytest.raises(error, match=cause):
        gpuflow.linalg.eig(a)


def test_a_dask_array_stays_lazy():
    def never(block):
        raise AssertionError("computed")

    a = dask.array.zeros((6, 3, 3), chunks=2).map_blocks(never, meta=np.empty((0, 0, 0)))
    assert gpuflow.linalg.eig(a)[1].shape == (6, 3, 3)


@pytest.mark.parametrize(
    ("backend", "count", "n"),
    [
        ("numpy", 40_000, 5),
        pytest.param("cupy", 40_000, 5, marks=pytest.mark.gpu),
        pytest.param("cupy", 3_000_000, 3, marks=pytest.mark.gpu),
    ],
)
def test_long_batches(backend, count, n):
    a, xp = normal((count, n, n), "complex64"), open_backend(backend).xp
    assert_eigenvectors(a, *map(on_host, gpuflow.linalg.eig(xp.asarray(a))))
    found = solved(a + dagger(a), open_backend(backend), "hermitian", left=False)
    assert_eigenvectors(a + dagger(a), found.values, found.right)

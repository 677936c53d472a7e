"""Every form of a fixed matrix does what its dense form does."""

import pickle
import tracemalloc
from functools import reduce

import numpy as np
import pytest
from matrices import normal
from scipy import sparse

from gpuflow.backends.choice import open_backend
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.syntax import parse
from gpuflow.operators.kronecker import apply_product
from gpuflow.operators.local_sum import LocalSum
from gpuflow.operators.matrix import WrittenOut


def random_sum(rng, sites, levels):
    """A local sum, and the same from NumPy's Kronecker products."""
    total, dense = LocalSum.identity(levels**sites) * 0.5, 0.5 * np.eye(levels**sites)
    for _ in range(2):
        term, factors = LocalSum.identity(levels**sites), [np.eye(levels)] * sites
        for site in rng.integers(sites, size=3):
            factor = rng.standard_normal((levels, levels, 2)) @ [1, 1j]
            factor *= np.eye(levels) if rng.random() < 0.3 else 1
            term = term @ LocalSum.on_site(WrittenOut(factor), int(site), sites)
            factors[site] = factors[site] @ factor
        total, dense = total + term, dense + reduce(np.kron, factors)
    return total, dense


FORMS = {
    "local": lambda x: x,
    "sparse": lambda x: WrittenOut(x.entries),
    "dense": lambda x: WrittenOut(x.dense()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("sites", "levels"), [(2, 3), (7, 2), (6, 3)])
def test_a_form_agrees_with_numpy(backend, form, sites, levels):
    rng, backend = np.random.default_rng(sites), open_backend(backend)
    (a, dense_a), (b, dense_b) = (random_sum(rng, sites, levels) for _ in range(2))
    found = pickle.loads(pickle.dumps(FORMS[form](a) @ b.adjoint() * 2j + b))
    expected = 2j * dense_a @ dense_b.conj().T + dense_b
    within = {"rtol": 0, "atol": 1e-13 * abs(expected).sum(axis=1).max()}
    np.testing.assert_allclose(found.dense(), expected, **within)
    np.testing.assert_allclose(found.diagonal(), expected.diagonal(), **within)
    for shape, dtype in (((len(expected), 3), "float64"), ((4, len(expected), 2), "complex128")):
        columns = normal(shape, dtype)
        image = backend.to_host(found.apply(backend.xp.asarray(columns), backend))
        np.testing.assert_allclose(image, expected @ columns, **within)


def test_a_real_sparse_matrix_need_not_be_square(backend):
    backend, entries = open_backend(backend), sparse.random_array((700, 90), density=0.02, rng=0)
    columns = normal((3, 90, 5), "complex128")
    image = WrittenOut(entries).apply(backend.xp.asarray(columns), backend)
    np.testing.assert_allclose(backend.to_host(image), entries.toarray() @ columns, atol=1e-13)


def test_a_kronecker_product_is_applied_factor_by_factor(backend):
    backend = open_backend(backend)
    factors = [normal((n, n), "complex128" if n == 3 else "float64") for n in (2, 3, 5, 4)]
    columns = normal((2, 120, 3), "complex128")
    image = apply_product(factors, backend.xp.asarray(columns), backend.xp)
    np.testing.assert_allclose(
        backend.to_host(image), reduce(np.kron, factors) @ columns, atol=1e-11
    )


def matrix_of(text):
    return interpret(parse(text), {}, None).as_matrix("it")


def test_lattice_terms_keep_their_structure():
    matrix = matrix_of(
        "3 + ring(14, sz, sz) + dag(site(sp, 2, 14))*site(sx, 2, 14) - chain(14, sx)/2"
    )
    assert isinstance(matrix, LocalSum)
    assert len(matrix.terms) == 1 + 14 + 1 + 14
    assert matrix_of("chain(14, sx) - sum(site(sx, i, 14) for i in range(14))").is_zero


def test_a_local_sum_is_applied_without_being_written_out():
    matrix, state = matrix_of("chain(14, sx)"), np.ones((2**14, 1))
    tracemalloc.start()
    image = matrix.apply(state)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (image == 14).all()
    assert peak < 14 * state.nbytes  # what the entries alone would take


@pytest.mark.parametrize("form", FORMS)
def test_sites_are_found_in_any_form(form):
    matrix = FORMS[form](
        matrix_of("chain(7, sz, sz) + chain(7, sy) + site(sx, 1, 7)*site(sx, 2, 7)")
    )
    assert [size for size in (2, 4, 8, 16) if matrix.separates_after(size)] == [2, 8, 16]
    expected = matrix_of("chain(2, sy) + kron(sx, sx)").dense()
    np.testing.assert_array_equal(matrix.summand(2, 8).dense(), expected)

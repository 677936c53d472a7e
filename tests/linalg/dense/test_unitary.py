import numpy as np
import pytest
from reference import distance
from scipy.stats import ortho_group, unitary_group

from gpuflow.backends.choice import open_backend
from gpuflow.linalg.dense.eig import unitary

THETA = unitary._ANGLES[0]
SPECTRA = {
    "generic": np.random.default_rng(0).uniform(-np.pi, np.pi, 40),
    "identity": np.zeros(5),
    "degenerate at the ends of the zone": np.repeat([0, np.pi, -np.pi, 0.3, -0.3], 3),
    "clustered": 1 + np.array([0, 1e-15, 1e-13, 1e-11, 1e-9, 1e-7, 1e-5]),
    **{
        f"colliding within {miss:g}": np.array([0.7, -0.7 + miss, 2]) - THETA
        for miss in (0, 1e-14, 1e-11, 1e-8, 1e-5)
    },
    "close, where the cosine is flat": np.array([-1e-8, 2e-8, 1e-6, np.pi, np.pi + 1e-7]) - THETA,
}


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("vectors", [False, True])
@pytest.mark.parametrize("name", SPECTRA)
def test_spectrum(opened, name, symmetric, vectors):
    device, values = opened, np.exp(1j * SPECTRA[name])
    bases = (ortho_group if symmetric else unitary_group).rvs(len(values), size=6, random_state=1)
    u = bases * values @ bases.conj().swapaxes(1, 2)
    u[2] = np.nan
    with np.errstate(all="ignore"):
        found = unitary.eig_unitary(
            device.xp.asarray(u), device, accuracy=1e-12, vectors=vectors, symmetric=symmetric
        )
    got, error = device.to_host(found.values), device.to_host(found.error)
    assert np.isnan(got[2]).all()
    assert np.isnan(error[2])
    for k in (0, 1, 3, 4, 5):
        assert error[k] <= 1e-12
        assert distance(got[k], values) <= error[k] + 1e-14
        if vectors:
            v = device.to_host(found.vectors[k])
            assert abs(v.conj().T @ v - np.eye(len(v))).max() < 1e-13
            assert abs(u[k] @ v - v * got[k]).max() <= error[k] + 1e-14


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("imaginary", [0, 1j])
def test_hermitian_solver(backend, size, imaginary):
    """There are more matrices than one call of cuSOLVER takes."""
    device, rng, shape = open_backend(backend), np.random.default_rng(size), (34_000, size, size)
    a = rng.standard_normal(shape) + imaginary * rng.standard_normal(shape)
    a[:1000] = a[:1000].round()  # with zeros and equal eigenvalues
    a = (a + a.conj().swapaxes(1, 2)) * 10.0 ** rng.integers(-100, 100, (len(a), 1, 1))
    a[0], a[-1, 0, 0] = 0, np.inf
    values, v = map(device.to_host, device.eigh(device.xp.asarray(a)))
    assert np.isnan(values[-1]).all()
    a, values, v = a[:-1], values[:-1], v[:-1]
    assert (np.diff(values) >= 0).all()
    assert abs(v.conj().swapaxes(1, 2) @ v - np.eye(size)).max() < 1e-14
    residual = abs(a @ v - v * values[:, None]).max(axis=(1, 2))
    assert (residual <= 2e-14 * abs(a).max(axis=(1, 2))).all()


@pytest.mark.parametrize("size", [3, 14, 40, 200])
@pytest.mark.parametrize("imaginary", [0, 1j])
def test_hermitian_solver_with_tiny_couplings(backend, size, imaginary):
    device, rng, shape = open_backend(backend), np.random.default_rng(size), (64, size, size)
    a = rng.standard_normal(shape) + imaginary * rng.standard_normal(shape)
    a *= 10.0 ** -np.arange(3, 320, 5)[:, None, None]
    a = a + a.conj().swapaxes(1, 2) + np.diag(np.arange(size) // 2)
    values, v = map(device.to_host, device.eigh(device.xp.asarray(a)))
    assert abs(v.conj().swapaxes(1, 2) @ v - np.eye(size)).max() < 1e-13
    assert abs(a @ v - v * values[:, None]).max() < 1e-13 * size

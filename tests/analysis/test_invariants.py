"""Chern and winding numbers are right or NaN, however a result is cut up or read."""

import numpy as np
import pytest
import xarray as xr

import gpuflow
from gpuflow.analysis import chern_number, displaced_state_overlap, planes, winding_number

OVER = ("k1", "k2")
TWO_BANDS = "sin(k1)*sx + sin(k2)*sy + (m + cos(k1) + cos(k2))*sz"


def bands(hamiltonian=TWO_BANDS, num=18, m=(-3, -1, 1, 3), output=None, k1=None, **keys):
    """Qi, Wu and Zhang's model. Its bands are topological for |m| < 2."""
    zone = {"start": 0, "stop": "2*pi", "num": num, "endpoint": False}
    workflow = {
        "workflow": "floquet",
        "parameters": {"T": 0.3},
        "sweep": {"k2": zone, "m": list(m), "k1": zone | (k1 or {})},
        "hamiltonian": hamiltonian,
        "times": 4,
        "save": ["modes", "micromotion"],
    }
    return gpuflow.sweep(workflow | keys, output=output, cluster="direct", quiet=True)


def test_the_sign_is_that_of_the_plaquettes_sum():
    result = bands()
    modes = result.modes.isel(level=0).transpose("m", "k1", "k2", "basis").values
    first, second = ((modes.conj() * np.roll(modes, -1, axis)).sum(axis=3) for axis in (1, 2))
    flux = np.angle(first * np.roll(second, -1, 1) * np.roll(first, -1, 2).conj() * second.conj())
    expected = np.rint(flux.sum(axis=(1, 2)) / (2 * np.pi))
    assert abs(expected).tolist() == [0, 1, 1, 0]
    found = chern_number(result)
    xr.testing.assert_equal(
        found, xr.DataArray(np.c_[expected, -expected], {"m": result.m}, ("m", "level"))
    )
    xr.testing.assert_equal(chern_number(result, ("k2", "k1")), -found)
    xr.testing.assert_equal(chern_number(result.isel(k1=slice(None, None, -1))), found)
    assert not chern_number(result, levels=[0, 1]).any()
    np.testing.assert_array_equal(
        winding_number(result, OVER, 0) - winding_number(result, OVER, -np.pi), expected
    )


@pytest.mark.parametrize("most_bytes", [1, 30_000, 100_000])
def test_a_store_is_read_in_parts(monkeypatch, most_bytes):
    whole = bands(output="a.zarr", num=10, chunks={"k1": 4, "m": 3}).load()
    expected = chern_number(whole), winding_number(whole, OVER, 0)
    assert expected[1].notnull().all()
    monkeypatch.setattr(planes, "MOST_BYTES", most_bytes)
    xr.testing.assert_equal(chern_number("a.zarr"), expected[0])
    xr.testing.assert_equal(winding_number("a.zarr", OVER, 0), expected[1])


def test_degenerate_bands_have_a_number_only_as_a_group():
    result = bands(f"kron({TWO_BANDS}, eye(2))", m=[1])
    assert chern_number(result).isnull().all()
    assert abs(chern_number(result, levels=[0, 1])) == abs(winding_number(result, OVER, 0)) == 2


def test_in_a_sector():
    result = bands(
        f"kron({TWO_BANDS}, sx)", m=[1], sector=[{"operator": "kron(eye(2), sx)", "value": 1}]
    )
    assert (
        winding_number(result, OVER, 0)
        == chern_number(result)[0, 0]
        == chern_number(bands(m=[1]))[0, 0]
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"m": [2]},
        {"m": [2], "num": 17},
        {"m": [1], "num": 3},
        {"m": [1], "k1": {"stop": 4}},
        {"m": [1], "hamiltonian": f"{TWO_BANDS} + (sx/k1 if k1 + k2 == 0 else 0)"},
    ],
)
def test_nan_where_it_cannot_be_sure(changes):
    result = bands(**changes)
    assert chern_number(result).isnull().all()
    assert winding_number(result, OVER, 0).isnull().all()


def test_no_winding_number_inside_a_band():
    assert winding_number(bands(m=[1]), OVER, 0.6).isnull()


@pytest.mark.parametrize("num", [5, 8, 11, 14])
def test_a_coarse_grid_is_right_or_nan(num):
    masses = np.random.default_rng(num).uniform(-2.5, 2.5, 40)
    found = chern_number(bands(m=masses, num=num)).isel(level=0)
    expected = chern_number(bands(m=[1]))[0, 0].item() * np.sign(masses) * (abs(masses) < 2)
    assert ((found == expected) | found.isnull()).all()


@pytest.mark.parametrize("winding", [1, 2])
def test_an_inversion_between_the_points_is_not_taken_for_none(winding):
    """The bands are inverted only near k = 0, which is the middle of a plaquette."""
    zone = {"start": "-pi", "stop": "pi", "num": 11, "endpoint": False}
    hopping = f"0.1*(sin(k1) + 1j*sin(k2))^{winding}"
    result = bands(
        f"{hopping}*sm + conj({hopping})*sp + (cos(k1) + cos(k2) - m)*sz",
        sweep={"k1": zone, "k2": zone, "m": [1.93, 1.951, 1.99, 3]},
    )
    for found in (chern_number(result).isel(level=0), winding_number(result, OVER, 0)):
        np.testing.assert_array_equal(found, [np.nan, np.nan, np.nan, 0])


def test_a_driven_oscillator_is_only_displaced():
    workflow = {
        "workflow": "floquet",
        "sweep": {
            "F": {"start": 0, "stop": -0.5, "num": 16},
            "w": [1, 1.03],
            "omega": {"start": 1.618, "stop": 1.7, "num": 4},
        },
        "hamiltonian": "w*number(12) + F*cos(omega*t)*(destroy(12) + dag(destroy(12)))",
        "save": "modes",
    }
    result = gpuflow.sweep(workflow, cluster="direct")
    result.status[3, 0, 1] = 2
    overlap = displaced_state_overlap(result, "omega", "F")
    assert overlap.dims == ("F", "w", "omega", "level")
    assert np.argwhere(overlap.isel(level=0).isnull().values).tolist() == [[3, 0, 1]]
    assert overlap.isel(level=[0, 1]).min() > 0.999
    assert displaced_state_overlap(result.isel(F=slice(5)), "omega", "F").isnull().all()
    turned = result.assign(
        modes=result.modes.copy(data=np.fft.fft(result.modes, axis=-2, norm="ortho"))
    )
    assert displaced_state_overlap(turned, "omega", "F").isnull().all()


@pytest.mark.parametrize(
    ("call", "keys", "words"),
    [
        (chern_number, {"save": []}, "save: modes"),
        (lambda x: chern_number(x, ("k1", "K2")), {}, "did you mean 'k2'"),
        (lambda x: chern_number(x, "k1"), {}, "two different axes"),
        (lambda x: chern_number(x, levels=[2]), {}, "from 0 to 1"),
        (lambda x: chern_number(x.isel(k1=[0, 2, 1])), {}, "only rise or only fall"),
        (lambda x: winding_number(x, OVER, "pi"), {}, "must be an eigenphase"),
        (lambda x: winding_number(x, OVER, 0), {"states": [0]}, "needs all the levels"),
        (lambda x: chern_number("nowhere.zarr"), {}, "not a gpuflow store"),
    ],
)
def test_refusals(call, keys, words):
    with pytest.raises(gpuflow.WorkflowError, match=words):
        call(bands(num=3, m=[1], **keys))

"""Each bundled workflow reproduces the known value that docs/gallery.md gives."""

import re
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import command
from matplotlib import colors, pyplot
from matrices import attention_reference
from reference import integrate
from scipy.special import j1, jn_zeros

import gpuflow
from gpuflow.cli.new import bundled_workflows
from gpuflow.linalg import to_dense

PAGE = (Path(__file__).parents[1] / "docs/gallery.md").read_text()


@pytest.fixture
def run(backend):
    def sweep(name, **changes):
        changes = {key.replace("__", "."): value for key, value in changes.items()}
        result = gpuflow.sweep(
            bundled_workflows()[name],
            set=changes,
            backend=backend,
            cluster="direct",
            overwrite=True,
        )
        assert (result.status == 1).all()
        return result.load()

    return sweep


def drawn_by_the_gallery(name):
    """Runs the page's own code for a picture, on the store that a test has made."""
    (code,) = [x for x in re.findall(r"```python\n(.*?)```", PAGE, re.S) if f'"{name}.png"' in x]
    names = {"gpuflow": gpuflow, "numpy": np, "xarray": xr, "colors": colors, "pyplot": pyplot}
    exec(code, names)
    pyplot.close("all")
    assert Path(f"{name}.png").exists()
    return names


def test_every_workflow_has_its_section_and_picture():
    assert [name for name in bundled_workflows() if f"pictures/{name}.png" not in PAGE] == []


def test_transmon_ionisation(run):
    result = run("floquet", sweep__f=[7.515], sweep__amp__num=341).isel(f=0)
    phases = np.exp(-2j * np.pi * result.quasienergy / result.omega)
    for a, b, photons in [(1, 7, 82), (0, 11, 166)]:
        gap = abs(phases.isel(level=a) - phases.isel(level=b)).where(
            abs(result.photons - photons) < 40
        )
        assert float(result.photons[gap.argmin("amp")]) == pytest.approx(photons, abs=2)
        assert gap.min() < 0.03
    np.testing.assert_allclose(result.excitation[0], np.arange(20), atol=1e-6)


def test_the_resonance_map_passes_through_the_crossings(run):
    run("floquet", sweep__f={"start": 7.465, "stop": 7.565, "num": 3}, average={}, track=None)
    mixing = drawn_by_the_gallery("floquet")["mixing"].sel(f=7.515, method="nearest")
    for level, photons in [(1, 82), (0, 166)]:
        near = mixing.isel(level=level).where(abs(mixing.photons - photons) < 12)
        assert near.photons.values[near.argmax("amp")] == pytest.approx(photons, abs=3)
        assert near.max() > 0.2
    assert mixing[:50, :2].max() == 1e-3


def test_fluxonium(run):
    static = run(
        "fluxonium",
        sweep={},
        parameters__flux=0.5,
        parameters__amp=0,
        states=[0, 1, 2, 3],
        save="unfolded",
    )
    np.testing.assert_allclose(
        static.unfolded_quasienergy / (2 * np.pi), [0, 0.581849, 3.970436, 6.574488], atol=1e-6
    )
    result = run(
        "fluxonium", sweep__amp=[0.03, 0.05], sweep__flux={"start": 0.515, "stop": 0.54, "num": 51}
    )
    slope = result.quasienergy.diff("level").differentiate("flux").isel(level=0)
    dephasing = result.dephasing_rate.isel(level=0, other_level=1)
    np.testing.assert_array_equal(dephasing.idxmin("flux"), abs(slope).idxmin("flux"))
    assert (dephasing.min("flux") < dephasing.max("flux") / 30).all()
    drawn_by_the_gallery("fluxonium")


def test_parametric_gate(run):
    result = run(
        "parametric-gate", sweep__f={"start": 0.6, "stop": 0.603, "num": 61}, sweep__depth=[0.3]
    ).isel(depth=0)
    turns = np.exp(1j * result.quasienergy * result["T"])
    gaps = abs(np.angle(turns[:, 2] / turns[:, 1])) / result["T"].values
    gap, f = gaps.min(), float(result.f[gaps.argmin()])
    assert gap / (2 * np.pi) == pytest.approx(2 * 0.02 * j1(0.3 / f), rel=0.02)
    lowering = np.diag(np.sqrt([1, 2]), 1)
    a, b = np.kron(lowering, np.eye(3)), np.kron(np.eye(3), lowering)
    static = 5.5 * a.T @ a - 0.1 * a.T @ a.T @ a @ a + 4.9 * b.T @ b - 0.11 * b.T @ b.T @ b @ b
    static += 0.02 * (a + a.T) @ (b + b.T)
    u = integrate(
        lambda t: 2 * np.pi * (static + 0.3 * np.cos(2 * np.pi * f * t) * a.T @ a), 0, 1 / f
    )
    periods = np.arange(130)
    swapped = [abs(np.linalg.matrix_power(u, k)[1, 3]) ** 2 for k in periods]
    np.testing.assert_allclose(swapped, np.sin(gap * periods / f / 2) ** 2, atol=0.01)


def test_graphene(run):
    run("graphene", sweep__k1__num=24, sweep__k2__num=24)
    found = drawn_by_the_gallery("graphene")
    assert [found[name].values.tolist() for name in ("chern", "w0", "w1")] == [
        [-3, -1],
        [-1, -1],
        [2, 0],
    ]


def test_lattice_bulk(run):
    result = run("lattice-bulk", sweep__J=["2.5*pi"])
    assert not gpuflow.analysis.chern_number(result).any()
    assert [
        abs(gpuflow.analysis.winding_number(result, ("k1", "k2"), gap)) for gap in (0, np.pi)
    ] == [1, 1]
    drawn_by_the_gallery("lattice-bulk")


def test_tunnelling(run):
    crossings = np.array([2.39315975, 5.51344874])
    result = run(
        "tunnelling",
        sweep__A=np.sort([*np.arange(0, 6, 0.2), *crossings - 1e-6, *crossings + 1e-6]),
    )
    signs = np.sign(result.quasienergy[:, 0].values)
    np.testing.assert_allclose(result.A[np.flatnonzero(np.diff(signs))], crossings - 1e-6)


@pytest.mark.parametrize("photons", [1, 2, 3])
def test_interference(run, photons):
    node = jn_zeros(photons, 1)[0]
    bias = [photons - 0.5, photons - 0.06, photons, photons + 0.06]
    result = run("interference", sweep__bias=bias, sweep__A=[node - 2, node])
    flip = result.transition_probability.sel(final=1, initial=0)
    assert flip[2, 0] > 0.48
    assert flip[0, 0] < 0.1
    assert flip[[1, 3], 0].min() > 0.25
    assert flip[[1, 3], 1].max() < 0.03


@pytest.mark.parametrize(("amplitude", "shift"), [(1, 0.063224), (3.5, 0.707959)])
def test_bloch_siegert(run, amplitude, shift):
    result = run(
        "bloch-siegert", sweep__A=[amplitude], sweep__omega=1 + shift + np.array([-1e-6, 1e-6])
    )
    assert result.polarisation[:, 0, 0].prod() < 0


def test_kicked_ising(run):
    weak, strong = run("kicked-ising", parameters__L=10, sweep__g__num=2).gap_ratio.values
    assert weak < 0.42
    assert strong == pytest.approx(0.53, abs=0.025)


def test_time_crystal(run):
    result = run("time-crystal", sweep__angle=["0.6*pi", "0.98*pi"], sweep__sample__stop=19)
    energies = result.quasienergy.values
    mismatch = np.median(abs(energies[..., 32:] - energies[..., :32] - np.pi), axis=(1, 2))
    assert mismatch[0] > 1e-2
    assert mismatch[1] < 1e-6


def test_magnetisation(run):
    run("magnetisation", sweep__sample__stop=3, parameters__L=10)
    staggered = drawn_by_the_gallery("magnetisation")["staggered"]
    assert staggered[0].min() > 0.8
    assert abs(staggered[2, 100:].mean()) < 0.01


def test_eigenstate_entanglement(run):
    run("eigenstate-entanglement", sweep__g__num=2, sweep__sample=[0])
    weak, strong = drawn_by_the_gallery("eigenstate-entanglement")["entropy"].mean(
        ["sample", "level"]
    )
    assert weak < 0.5
    assert float(strong) == pytest.approx((12 * np.log(2) - 1) / 2, rel=0.01)


def test_bose_hubbard(run):
    free, frozen = run("bose-hubbard", sweep__K=[0, jn_zeros(0, 1)[0]], periods=10).imbalance
    assert frozen.min() > 0.95
    assert free.min() < 0.1


def test_rabi_chevron(run):
    result = run("rabi-chevron", sweep__omega__num=9)
    rate = np.hypot(0.03, result.omega - 1)
    expected = (0.03 / rate * np.sin(rate * np.pi * result.period / result.omega)) ** 2
    assert abs(result.excited - expected).max() < 0.05  # what the rotating wave leaves out


def test_lattice_strip(run):
    result = run("lattice-strip", sweep__k__num=101)
    for gap in (0, np.pi):
        apart = abs(np.exp(-1j * result.quasienergy) - np.exp(1j * gap))
        inside = (apart < 0.1) & (apart > 1e-6)  # where two cross, their modes are arbitrary
        positions = result.position.values[inside]
        assert (abs(positions - 9.5) > 8).all()
        assert set(np.sign(positions - 9.5)) == {-1, 1}


def test_spectrum(run):
    result = run("spectrum", sweep__amplitude__num=9)
    static, drive = (
        np.random.default_rng(seed).random((2, 12, 12)).trace(0, 1, 2) @ [1, 1j] for seed in (0, 1)
    )
    np.testing.assert_allclose(
        result.eigenvalue.sum("level"), static + result.amplitude * (drive - 6 - 6j)
    )


def test_mathieu(run):
    result = run("mathieu", sweep__a=[0], sweep__q=[0.9080455, 0.9080465])
    inside, outside = result.exponent.real.max("level").values.ravel()
    assert abs(inside) < 1e-9
    assert outside > 1e-4


def test_damped_qubit(run):
    result = run("damped-qubit", sweep__omega=[0.98, 1], sweep__A=[0.01]).isel(A=0)
    lorentzian = 0.01**2 / (4 * (result.omega - 1) ** 2 + 0.02**2 + 2 * 0.01**2)
    np.testing.assert_allclose(result.population, lorentzian, rtol=5e-3)


def test_kerr_bistability(run):
    photons = run("kerr-bistability", sweep__detuning=[2], sweep__drive=[0.5, 3]).photons.values[0]
    roots = [np.roots([0.04, -0.8, 4.25, -(drive**2)]) for drive in (0.5, 3)]
    np.testing.assert_allclose(photons, [x[x.imag == 0].real.item() for x in roots], rtol=0.05)


def test_level_statistics_against_the_size(run):
    result = run("finite-size", sweep__L=[4, 7], sweep__g=[0.02, 0.7], sweep__sample__stop=4)
    np.testing.assert_allclose(result.gap_ratio.sel(L=7).mean("sample"), [0.39, 0.53], atol=0.03)


def test_a_sweet_spot_lies_on_the_dark_line(run):
    amp = float(run("sweet-spots", sweep__flux=[0.528], tolerance=1e-5, find__within=1e-4).amp[0])
    result = run("fluxonium", sweep__flux=[0.528], sweep__amp=[amp - 0.005, amp, amp + 0.005])
    left, middle, right = result.dephasing_rate.values[0, :, 0, 1]
    assert middle < min(left, right) / 2


def test_drag(run):
    result = run("drag", sweep__anharmonicity=[-0.3], sweep__length=[30])
    np.testing.assert_allclose([result.amp.item(), result.beta.item()], [1, 0.5], atol=0.01)


def test_fit(run):
    result = run("fit")
    for name, made_from in {"EJ": 4, "EC": 1, "EL": 1}.items():
        assert abs(result[name] - made_from) < result[f"{name}_error"] < 0.01


def test_cat_qubit(run):
    run("cat-qubit", sweep__size=[1, 2, 4])
    lifetime = drawn_by_the_gallery("cat-qubit")["lifetime"].values
    assert lifetime[1] > 1.5 * lifetime[0]
    assert 0.5 < lifetime[2] * 0.02 * 0.05 < 2


def test_mollow(run):
    result = run("mollow", sweep__rabi=[40], frequencies=[-40, 0, 40], delays=[0]).isel(rabi=0)
    np.testing.assert_allclose(result.light, [1 / 3, 1, 1 / 3], rtol=0.01)
    assert abs(result.pairs) < 1e-12


def test_svd(run):
    values = run("svd", input__random=[2, 512, 512]).singular_value.values
    assert abs(values[:, 0] / (2 * 512**0.5) - 1).max() < 0.02
    assert abs((values.astype(float) ** 2).sum(axis=1) / 512**2 - 1).max() < 0.01


def test_waves(run):
    values = run("waves").singular_value.isel(noise=0)
    np.testing.assert_allclose(values[:4], np.array([1, 1, 0.4, 0.4]) * 1536**0.5 / 2, rtol=0.005)
    assert values[4] < 0.15


def test_pseudospectrum(run):
    grcar = sum(np.eye(32, k=k) for k in range(4)) - np.eye(32, k=-1)
    z = max(np.linalg.eigvals(grcar), key=lambda value: value.imag)
    result = run("pseudospectrum", sweep__x=[float(z.real), 3], sweep__y=[float(z.imag)])
    at_an_eigenvalue, outside = result.singular_value.values[:, 0, -1]
    assert at_an_eigenvalue < 1e-13
    assert outside > 0.1


def drawn(seed, leading, shape):
    streams = (np.random.default_rng([seed, i]) for i in range(np.prod(leading)))
    return np.float32([x.standard_normal(shape) for x in streams]).reshape(leading + shape)


def test_masked_matmul(run):
    result = run("masked-matmul", a__random=[2, 512, 64], b__random=[2, 64, 512])
    assert result.sizes["block"] == 352
    dense, expected = to_dense(result).values, drawn(0, (2,), (512, 64)) @ drawn(1, (2,), (64, 512))
    np.testing.assert_allclose(dense[dense != 0], expected[dense != 0] / 8, atol=1e-5)


def test_attention_from_a_copy(backend):
    assert command("new", "attention").exit_code == 0
    result = gpuflow.sweep("attention.yaml", backend=backend, cluster="direct")
    q, k, v = (drawn(seed, (2, heads), (200, 32)) for seed, heads in enumerate((8, 2, 2)))
    row, column = np.ogrid[:200, :200]
    expected = attention_reference(q, k, v, (column <= row) & (row - column < 48))
    np.testing.assert_allclose(result.attention, expected, atol=4e-6)


def test_a_copy_brings_its_data():
    assert "Wrote data/waves.zarr" in command("new", "waves").output
    assert command("sweep", "waves.yaml", "--dry-run").exit_code == 0

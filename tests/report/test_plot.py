"""Which picture is drawn, and what is in it."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import QUBIT, command, sweep
from matplotlib.collections import LineCollection, PathCollection, QuadMesh
from matplotlib.text import Text

import gpuflow
from gpuflow.report import pictures
from gpuflow.report.plot import draw
from gpuflow.report.statistics import ratio_density

MEASURED = (
    QUBIT
    + "track: A\naverage: {z: sz}\nexpect: {plus: sp}\nsave: [micromotion, propagator]\ntimes: 2\n"
)


def labels(figure):
    return [text for axes in figure.axes for text in (axes.get_xlabel(), axes.get_ylabel()) if text]


@pytest.mark.parametrize(
    ("variable", "selected", "wanted"),
    [
        (None, {}, ["bias", "A", "z, averaged over a period"]),
        (None, {"bias": 0.3}, ["A", "quasienergy", "z, averaged over a period"]),
        (None, {"bias": 1, "level": 1}, ["A", "z, averaged over a period"]),
        (None, {"bias": 1, "A": 1}, ["level", "quasienergy", "z, averaged over a period"]),
        ("quasienergy", {}, ["bias", "A", "smallest gap between quasienergies"]),
        ("quasienergy", {"A": 1}, ["bias", "quasienergy"]),
        ("plus", {"level": 1}, ["bias", "A", "modulus of plus, at t = 0"]),
        ("error", {"A": 4}, ["bias", "estimated error of the eigenphases"]),
        (
            "micromotion",
            {"bias": 1, "A": 1, "time": 0.5},
            ["level", "basis", "modulus of Floquet modes in time"],
        ),
    ],
)
def test_the_picture_suits_what_is_left_free(variable, selected, wanted):
    sweep(MEASURED)
    assert labels(draw("case.zarr", variable, selected)) == wanted


def test_only_tracked_levels_are_joined_and_never_across_the_edge():
    sweep(
        "workflow: floquet\nsweep: {x: {start: 0.1, stop: 9, num: 90}, y: [0, 1]}\nsteps: [{kick: x*sz}]\ntrack: x\n"
    )
    (lines,) = draw("case.zarr", None, {"y": 0}).axes[0].collections
    assert isinstance(lines, LineCollection)
    rises = [abs(segment[1, 1] - segment[0, 1]) for segment in lines.get_segments() if len(segment)]
    np.testing.assert_allclose(rises, [0.1] * (2 * 89 - 2))
    assert isinstance(draw("case.zarr", None, {"x": 1}).axes[0].collections[0], PathCollection)


def test_thinning_a_large_map_hides_no_flagged_or_missing_point(monkeypatch):
    monkeypatch.setattr(pictures, "MOST_ALONG_A_MAP", 3)
    sweep(QUBIT.replace("gap*sx", "gap*sx/(A - 1)"))
    Path("case.zarr/status/c/2/2").unlink()
    figure = draw("case.zarr", None, {})
    _, missing, flagged = (~mesh.get_array().mask for mesh in figure.axes[0].findobj(QuadMesh))
    assert np.argwhere(missing).tolist() == [[2, 2]]
    assert flagged.tolist() == [[True] * 3, [False] * 3, [False] * 3]
    assert [text.get_text() for text in figure.legends[0].texts] == ["missing", "flagged"]


@pytest.mark.parametrize(
    ("axis", "histograms"),
    [("[0.1, 0.5, 0.9]", ["g = 0.1", "g = 0.9"]), ("[1, 2]", ["all points"])],
)
def test_gap_ratios_beside_the_ensembles(axis, histograms):
    sweep(
        f"workflow: floquet\nsweep: {{g: {axis}}}\nsteps: [{{kick: jy(9)}}, {{kick: g*jz(9)^2}}]\nsave: gap_ratio\n"
    )
    legend = [text.get_text() for text in draw("case.zarr", None, {}).axes[1].get_legend().texts]
    assert legend == [*histograms, "Poisson, mean 0.386", "COE, mean 0.53", "CUE, mean 0.6"]


@pytest.mark.parametrize(("beta", "mean"), [(0, 0.386), (1, 0.536), (2, 0.603)])
def test_the_ensembles_curves(beta, mean):
    r = (np.arange(1000) + 0.5) / 1000
    assert ratio_density(r, beta).mean() == pytest.approx(1, abs=1e-5)
    assert (r * ratio_density(r, beta)).mean() == pytest.approx(mean, abs=1e-3)


@pytest.mark.parametrize("selected", [{}, {"bias": 0}, {"bias": 0, "A": 0}])
@pytest.mark.parametrize("variable", ["z", "gap_ratio"])
def test_a_store_with_nothing_finished(variable, selected):
    sweep(QUBIT + "track: A\nexpect: {z: sz}\nsave: gap_ratio\n")
    shutil.rmtree("case.zarr/status/c")
    figure = draw("case.zarr", variable, selected)
    figure.savefig("case.png")
    assert ("missing" in [text.get_text() for text in figure.findobj(Text)]) == (len(selected) < 2)


def test_the_summary_ends_with_a_command_that_writes_each_format():
    last = sweep(QUBIT).output.splitlines()[-1]
    assert last == f"Plot with  gpuflow plot {Path('case.zarr').resolve()}"
    assert command("plot", "case.zarr").exit_code == 0
    for name in ("x.svg", "x.pdf"):
        command("plot", "case.zarr", "-o", name, "--select", "A=pi/2")
    starts = [Path(name).read_bytes()[:4] for name in ("case.png", "x.svg", "x.pdf")]
    assert starts == [b"\x89PNG", b"<?xm", b"%PDF"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere.zarr"], "not a gpuflow store"),
        (["case.yaml"], "not a gpuflow store"),
        (["case.zarr", "-o", "x.jpg"], ".png"),
        (["case.zarr", "-o", "no/x.png"], "cannot be written"),
        (["case.zarr", "--variable", "quasienergies"], "did you mean 'quasienergy'"),
        (["case.zarr", "--select", "bais=0"], "did you mean 'bias'"),
        (["case.zarr", "--select", "A=9"], "from 0 to 4"),
        (["case.zarr", "--select", "A"], "AXIS=NUMBER"),
        (["case.zarr", "--variable", "error"], "damaged"),
    ],
)
def test_refusal(arguments, words):
    sweep(QUBIT)
    os.truncate("case.zarr/error/c/0/0", 9)
    result = command("plot", *arguments)
    assert result.exit_code == 2
    assert words in result.output


TWO_AXES = "sweep: {x: [0.5, 1, 2], y: [1, 2]}\n"
GENERAL = f"workflow: eig\n{TWO_AXES}matrix: x*sp - y*sm\n"
HERMITIAN = f"workflow: eig\n{TWO_AXES}matrix: x*sx + y*sz\nstructure: hermitian\n"
PERIODIC = f"workflow: floquet\n{TWO_AXES}parameters: {{omega: 1}}\n"
GENERATOR = PERIODIC + "generator: x*cos(t)*sp - y*sm\n"
DAMPED = PERIODIC + "hamiltonian: x*cos(t)*sx\ncollapse: [y*sm]\n"


def plane(name, *more):
    return [f"real part of the {name}", f"imaginary part of the {name}", *more]


@pytest.mark.parametrize(
    ("text", "selected", "wanted"),
    [
        (GENERAL, {}, ["x", "y", "largest real part of an eigenvalue"]),
        (GENERAL, {"y": 1}, plane("eigenvalue", "x")),
        (GENERAL, {"x": 1, "y": 1}, plane("eigenvalue")),
        (HERMITIAN, {}, ["x", "y", "lowest eigenvalue"]),
        (HERMITIAN, {"x": 1, "y": 1}, ["level", "eigenvalue"]),
        (HERMITIAN + "track: x\nexpect: {z: sz}\n", {"y": 1}, ["x", "eigenvalue", "z"]),
        ("workflow: eig\ninput: {random: [5, 3, 3]}\n", {}, plane("eigenvalue", "batch")),
        (GENERATOR, {}, ["x", "y", "largest real part of an exponent"]),
        (GENERATOR + "expect: {z: sz}\n", {"y": 1}, plane("multiplier", "z, at t = 0")),
        (DAMPED, {}, ["x", "y", "modulus of steady state at t = 0"]),
        (DAMPED, {"y": 1}, plane("multiplier", "x")),
        (DAMPED + "average: {z: sz}\n", {"y": 1}, ["x", "z, averaged over a period"]),
        (
            DAMPED + "average: {z: sz}\n",
            {"x": 1, "y": 1},
            ["column", "row", "modulus of steady state at t = 0"],
        ),
    ],
)
def test_eigenvalues_multipliers_and_steady_states(text, selected, wanted):
    sweep(text)
    figure = draw("case.zarr", None, selected)
    figure.savefig("case.png")
    assert labels(figure) == wanted


def test_the_complex_plane_has_the_good_points_and_tells_of_the_rest():
    sweep("workflow: eig\nsweep: {x: [0, 1, 2]}\nmatrix: (1 + 1j)/x\n")
    figure = draw("case.zarr", None, {})
    dots = np.ma.compress_rows(np.ma.masked_invalid(figure.axes[0].collections[0].get_offsets()))
    assert dots.tolist() == [[1, 1], [0.5, 0.5]]
    assert [text.get_text() for text in figure.legends[0].texts] == ["flagged points left out"]


def test_dates_and_labels_are_taken_by_position():
    dates = np.datetime64("2024-01-01", "ns") + np.arange(3) * np.timedelta64(1, "D")
    stack = (("time", "site", "y", "x"), np.ones((3, 2, 2, 2)))
    data = xr.Dataset({"field": stack}, {"time": dates, "site": ["north", "south"]})
    data.to_zarr("in.zarr", zarr_format=2)
    sweep("workflow: eig\ninput: in.zarr\n")
    assert labels(draw("case.zarr", None, {"site": 1})) == plane("eigenvalue", "time")


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"x": "A"}, ["A", "bias", "z, averaged over a period"]),
        (
            {"x": "power", "select": {"bias": 1}, "variable": "z"},
            ["power", "z, averaged over a period"],
        ),
        ({"x": "sum"}, ["sum", "A", "z, averaged over a period"]),
        (
            {"levels": [1, 0], "variable": "overlap", "log": True},
            ["bias", "A", "squared overlap with the point before"] * 2,
        ),
        (
            {"x": "harmonic", "variable": "lines", "select": {"bias": 1, "A": 1}, "log": True},
            ["harmonic", "modulus of lines, harmonics"],
        ),
        (
            {"x": "state", "variable": "z", "select": {"bias": 1, "A": 1}},
            ["state", "z, averaged over a period"],
        ),
        ({"variable": "z", "select": {"bias": 1, "A": 1}}, ["level", "z, averaged over a period"]),
        ({"levels": [1], "select": {"bias": 1}}, ["A", "quasienergy", "z, averaged over a period"]),
    ],
)
def test_the_options_from_python(options, wanted):
    more = "track: A\nstates: [0, 1]\naverage: {z: sz}\nharmonics: {lines: sx}\n"
    sweep(QUBIT + more, "--set", "operators={power: A^2, sum: A + bias}")
    for result in ("case.zarr", xr.open_zarr("case.zarr").load()):
        assert labels(gpuflow.plot(result, **options)) == wanted


def test_a_variable_over_level_is_its_own_curves():
    workflow = {
        "workflow": "floquet",
        "sweep": {"g": [0.1, 0.2, 0.3]},
        "steps": [{"kick": "jz(1) + g*jx(1)"}],
        "states": [0, 1, 2],
    }
    result = gpuflow.sweep(workflow, cluster="direct")
    for figure in (
        gpuflow.plot(result, "overlap", levels=[2, 1], log=True),
        gpuflow.plot(result.overlap, levels=[2, 1], log=True),
    ):
        (axes,) = figure.axes
        assert axes.get_yscale() == "log"
        assert [line.get_label() for line in axes.lines] == ["state 2", "state 1"]
        np.testing.assert_array_equal(
            [line.get_ydata() for line in axes.lines], result.overlap.T[[2, 1]]
        )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--x", "bais"], "did you mean 'bias'"),
        (["--x", "A", "--select", "A=1"], "A is fixed"),
        (["--x", "level", "--variable", "error"], "error does not vary along level"),
        (["--levels", "0,2"], "from 0 to 1"),
        (["--levels", "one"], "as in 0,1,4-7"),
        (["--log", "--variable", "quasienergy", "--select", "level=0"], "needs positive values"),
    ],
)
def test_wrong_options(arguments, words):
    sweep(QUBIT)
    refused = command("plot", "case.zarr", *arguments)
    assert refused.exit_code == 2
    assert words in refused.output

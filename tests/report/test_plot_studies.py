"""The pictures of pulses, tables, sizes, means and searches."""

import numpy as np
import pytest
from commands import command

import gpuflow
from gpuflow import WorkflowError

LEVELS = {"workflow": "eig", "structure": "hermitian"}
ROWS = {"row": {"table": {"name": ["a", "b", "c"], "x": [3, 1, 2], "y": [6.5, 2, 4]}}}


def run(**keys):
    return gpuflow.sweep(keys, cluster="direct", backend="numpy", quiet=True)


def test_a_pulse_is_a_curve_over_time():
    result = run(
        workflow="evolve",
        hamiltonian="sx",
        initial=[1, 0],
        duration=2,
        times=[0, 0.3, 2],
        expect={"z": "sz"},
    )
    (line,) = gpuflow.plot(result).axes[0].lines
    np.testing.assert_allclose(
        line.get_xydata(), [[t, np.cos(2 * t)] for t in (0, 0.3, 2)], atol=1e-6
    )


@pytest.mark.parametrize(("x", "wanted"), [(None, [3, 1, 2]), ("y", [6.5, 2, 4])])
def test_a_table_is_a_scatter_against_a_column(x, wanted):
    result = run(**LEVELS, sweep=ROWS, matrix="x*sz")
    (line,) = gpuflow.plot(result, "eigenvalue", {"level": 1}, x).axes[0].lines
    assert (line.get_linestyle(), line.get_xdata().tolist()) == ("None", wanted)


def test_each_size_has_a_curve_of_the_mean_with_its_standard_error():
    axes = {"n": [1, 2], "g": [1, 2, 3], "s": [0, 2, 4, -1]}
    result = run(**LEVELS, sweep=axes, matrix="(g*n + s/(s >= 0))*eye(n)", output="a.zarr")
    (axes,) = gpuflow.plot(result, mean="s").axes
    assert [x.get_text() for x in axes.get_legend().get_texts()] == ["n = 1", "n = 2"]
    np.testing.assert_allclose([x.get_ydata() for x in axes.lines], [[3, 4, 5], [4, 6, 8]])
    np.testing.assert_allclose(np.ptp(axes.collections[0].get_segments()[0][:, 1]), 4 / 3**0.5)
    assert axes.figure.legends[0].get_texts()[0].get_text() == "flagged points left out"
    assert command("plot", "a.zarr", "--mean", "s", "--select", "g=2").exit_code == 0
    with pytest.raises(WorkflowError, match="no axis 'S' left to average over; did you mean 's'"):
        gpuflow.plot(result, mean="S")


def test_a_fit_shows_the_data_the_model_and_the_residuals():
    find = {"vary": {"a": [0, 5]}, "fit": "(y - eigenvalue[0])/0.5", "over": "row"}
    result = run(
        **LEVELS, sweep=ROWS | {"k": [1, 2]}, parameters={"a": 1}, matrix="k*a*x", find=find
    )
    above, below = gpuflow.plot(result).axes
    model = 29.5 / 14 * np.array([1, 2, 3])
    np.testing.assert_allclose([x.get_ydata() for x in above.lines], [[2, 4, 6.5], model])
    np.testing.assert_allclose(below.lines[1].get_ydata(), ([2, 4, 6.5] - model) / 0.5, atol=1e-6)
    np.testing.assert_allclose(
        gpuflow.plot(result, "a").axes[0].lines[0].get_ydata(), model[0] / [1, 2]
    )


def test_a_varied_list_is_drawn_as_a_waveform():
    find = {"vary": {"w": [0, 5]}, "minimize": "eigenvalue[0]"}
    matrix = "(samples(w, 0, 'hold') - 1)^2 + (w[1] - 3)^2"
    result = run(**LEVELS, parameters={"w": [2, 2]}, matrix=matrix, find=find)
    (line,) = gpuflow.plot(result).axes[0].lines
    np.testing.assert_allclose(line.get_xydata(), [[0, 1], [0.5, 3], [1, 3]], atol=1e-5)

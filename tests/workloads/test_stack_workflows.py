"""`workflow: svd` and `workflow: masked_matmul`, from their keys to their stores."""

from pathlib import Path

import numpy as np
import pytest
import xarray
import xarray as xr
import zarr
from commands import command, files_of, sweep
from matrices import masked_reference, normal

import gpuflow
from gpuflow.linalg import to_dense
from gpuflow.report.plot import draw

WINDOW = {"pattern": "window", "width": 0, "block": 16}


def run(workflow, backend="numpy", **keys):
    options = {"backend": backend, "cluster": "direct", "quiet": True}
    return gpuflow.sweep({"workflow": workflow, **keys}, **options)


def test_an_svd_of_a_stack(any_backend):
    a = normal((2, 3, 5, 7), "float32")
    a[1, 2, 0, 0] = np.inf
    result = run("svd", any_backend, input=a, save="vectors", output="out.zarr")
    assert result.u.dims == ("batch_0", "batch_1", "row", "component")
    assert result.status.values.tolist() == [[1, 1, 1], [1, 1, 3]]
    rebuilt = xarray.dot(result.u, result.singular_value, result.vh, dim="component").values
    np.testing.assert_allclose(rebuilt.reshape(6, 5, 7)[:5], a.reshape(6, 5, 7)[:5], atol=1e-5)
    assert np.isnan(rebuilt[1, 2]).all()
    assert "SVD" in result.attrs["solvers"][0]


def test_an_svd_of_a_wide_matrix_over_a_sweep(backend):
    result = run("svd", backend, sweep={"x": [-3, 0.5]}, matrix=[["x", 0, 0], [0, 0, "2j"]], rank=1)
    np.testing.assert_allclose(result.singular_value, [[3], [2]])


def test_the_vectors_take_the_input_s_coordinates():
    coordinates = {"x": [0.5, 1.5], "y": [10, 20, 30]}
    data = xarray.Dataset({"field": (("x", "run", "y"), normal((2, 4, 3)))}, coordinates)
    data.chunk(x=1, y=2).to_zarr("in.zarr", consolidated=False)
    result = run("svd", input={"path": "in.zarr", "dims": ["y", "x"]}, save="vectors")
    assert (result.row.values.tolist(), result.column.values.tolist()) == ([10, 20, 30], [0.5, 1.5])


def test_a_masked_product_of_stacks_that_broadcast(any_backend):
    a, b = normal((4, 1, 20, 8), "float32"), normal((3, 36, 8), "float16")
    kept, a[2, 0, 5] = normal((3, 20, 36)) > 0, np.nan
    kept[1, 5] = False
    np.save("mask.npy", kept)
    keys = {"mask": "mask.npy", "transpose_b": True, "scale": "1/sqrt(4)", "softmax": True}
    result = run(
        "masked_matmul", any_backend, a=a, b=b, **keys, chunks={"batch_1": 2}, output="out"
    )
    assert result.status.values.tolist() == [[1, 1, 1], [1, 1, 1], [3, 1, 3], [1, 1, 1]]
    expected = masked_reference(a, b, kept, transpose_b=True, scale=0.5, softmax=True)
    expected[2, ::2] = np.nan
    np.testing.assert_allclose(result["product"], expected, atol=1e-6)
    assert result["product"].dtype == np.float32
    assert result.mask.dims == ("batch_1", "row", "column")
    assert (result.mask == kept).all()


@pytest.mark.parametrize("layout", ["dense", "blocks"])
@pytest.mark.parametrize("block", [5, 32])
def test_an_earlier_result_serves_as_a(backend, layout, block):
    a, b, v = (normal(shape) for shape in [(3, 40, 4), (4, 70), (70, 2)])
    a[1], mask = np.nan, {**WINDOW, "block": block, "causal": True}
    first = run("masked_matmul", backend, a=a, b=b, mask=mask, layout=layout, output="first.zarr")
    row, column = np.ogrid[:40, :70]
    expected = masked_reference(a, b, (row // block == column // block) & (column <= row))
    dense = to_dense(first) if layout == "blocks" else first["product"]
    assert dense.dims == ("batch", "row", "column")
    np.testing.assert_allclose(dense[::2], expected[::2], atol=1e-13)
    second = run("masked_matmul", backend, a="first.zarr", b=v)
    assert second.status.values.tolist() == [1, 3, 1]
    np.testing.assert_allclose(second["product"], expected @ v, atol=1e-13)


def test_named_dimensions_and_coordinates_come_from_either_side():
    q = xarray.Dataset({"q": (("text", "one", "word", "d"), normal((2, 1, 3, 4)))})
    q.assign_coords(text=np.array(["a", "b"], object), word=[7, 8, 9]).to_zarr(
        "q.zarr", consolidated=False
    )
    k = xarray.Dataset({"k": (("head", "key", "d"), normal((5, 2, 4)))})
    k.assign_coords(head=np.arange(5) * 2, key=[0.5, 1]).to_zarr("k.zarr", consolidated=False)
    result = run("masked_matmul", a="q.zarr", b="k.zarr", transpose_b=True)
    assert result["product"].dims == ("text", "head", "row", "column")
    found = {name: x.values.tolist() for name, x in result.coords.items()}
    assert found == {
        "text": ["a", "b"],
        "head": [0, 2, 4, 6, 8],
        "row": [7, 8, 9],
        "column": [0.5, 1],
    }


@pytest.mark.parametrize("layout", ["dense", "blocks"])
def test_a_mask_that_keeps_nothing(layout):
    zarr.create_array("mask.zarr", shape=(2, 2), dtype=bool)
    text = (
        "workflow: masked_matmul\na: {random: [3, 20, 4]}\nb: {random: [4, 20]}\n"
        f"mask: {{path: mask.zarr, per: block}}\nlayout: {layout}\n"
    )
    assert sweep(text).exit_code == 0
    assert "nothing left to compute" in sweep(text).output
    result = xarray.open_zarr("case.zarr")
    assert not (to_dense(result) if layout == "blocks" else result["product"]).values.any()
    assert command("plot", "case.zarr").exit_code == 0
    assert not run("masked_matmul", a="case.zarr", b=np.ones((20, 1)))["product"].any()


CASES = {
    "svd": "workflow: svd\ninput: {random: [6, 9, 4], dtype: float32}\nsave: vectors\n",
    "masked_matmul": "workflow: masked_matmul\na: {random: [6, 40, 4]}\nb: {random: [4, 40]}\n"
    "mask: {pattern: bigbird, block: 4, global: 1}\nlayout: blocks\n",
}


@pytest.mark.parametrize("name", CASES)
def test_a_cluster_resumes_a_direct_run(name):
    assert sweep(CASES[name] + "chunks: {batch: 2}").exit_code == 0
    before = files_of("case.zarr")
    Path("case.zarr/status/c/1").unlink()
    resumed = sweep(CASES[name], "--cluster", "cpu", "--workers", "1")
    assert "4 points kept from before" in resumed.output
    changed = {name for name, x in files_of("case.zarr").items() if x != before[name]}
    assert changed == {"case.zarr/zarr.json", "case.zarr/status/gpuflow.json"}


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("svd", "rank=2", "rank was 4 and is 2"),
        ("svd", "input.seed=1", "input differs"),
        ("masked_matmul", "mask.seed=1", "mask differs"),
        ("masked_matmul", "scale=2", "scale was 1.0 and is 2.0"),
        ("masked_matmul", "layout=dense", "layout was blocks of 4 and is dense"),
    ],
)
def test_another_run_is_refused(name, change, cause):
    sweep(CASES[name])
    refused = sweep(CASES[name], "--set", change)
    assert (refused.exit_code, cause in refused.output) == (2, True)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("svd", "rank=5", "rank: it is 5, but a 9 x 4 matrix has only 4"),
        ("svd", "input=gone.zarr", "gone.zarr does not exist"),
        ("svd", "input.random=[9]", "at least two dimensions"),
        ("masked_matmul", "b.random=[5, 40]", "a has shape (6, 40, 4) and b has shape (5, 40)"),
        ("masked_matmul", "b.random=[2, 4, 40]", "leading dimensions do not broadcast"),
        ("masked_matmul", "mask.local=2", "mask: the pattern bigbird has no 'local'"),
        ("masked_matmul", "mask.globl=2", "did you mean 'global'"),
        (
            "masked_matmul",
            "a_mask=wrong.npy",
            "a_mask: it has shape (4, 40), but the matrix is 40 x 4",
        ),
        ("masked_matmul", "b_mask=floats.npy", "b_mask: it must be Boolean"),
        ("masked_matmul", "scale=1j", "scale: it must be"),
        ("masked_matmul", "scale=1/0", "divides by zero"),
    ],
)
def test_refusals(name, change, cause):
    np.save("wrong.npy", np.ones((4, 40), bool))
    np.save("floats.npy", np.ones((4, 40)))
    refused = sweep(CASES[name], "--set", change)
    assert cause in refused.output
    assert (refused.exit_code, Path("case.zarr").exists()) == (2, False)


@pytest.mark.parametrize("layout", ["dense", "blocks"])
def test_the_plot_shows_one_head_beside_its_mask(layout):
    a, kept = normal((2, 40, 4)), normal((2, 40, 40)) > 1
    run("masked_matmul", a=a, b=a, transpose_b=True, mask=kept, layout=layout, output="out.zarr")
    result, mask = (x.images[0].get_array() for x in draw("out.zarr", None, {"batch": 1}).axes[:2])
    assert (mask == kept[1]).all()
    np.testing.assert_allclose(result.filled(0), a[1] @ a[1].T * kept[1])


def test_the_plots_of_singular_values():
    keys = {"sweep": {"x": [1, 2, 3], "y": [0, 0.5]}, "matrix": "diag([x, y])", "save": "vectors"}
    run("svd", **keys, output="out.zarr")
    assert draw("out.zarr", None, {}).axes[1].get_ylabel() == "smallest singular value"
    curves = draw("out.zarr", None, {"y": 0.5}).axes[0].collections[0].get_segments()
    assert [curve[:, 1].tolist() for curve in curves] == [[1, 0.5], [2, 0.5], [3, 0.5]]
    assert draw("out.zarr", None, {"x": 1, "y": 0}).axes[0].get_xlabel() == "component"
    assert draw("out.zarr", None, {"y": 0, "component": 0}).axes[0].get_xlabel() == "x"
    assert draw("out.zarr", "u", {"x": 1, "y": 0}).axes[0].get_ylabel() == "row"


def test_a_singular_vector_is_drawn_as_a_pattern():
    coordinates = {"time": np.arange(6) / 2, "lat": [30.0, 10, -10], "lon": [0, 5, 10, 15]}
    field = xr.DataArray(normal((2, 6, 3, 4)), coordinates, ["member", "time", "lat", "lon"])
    given = {"path": field, "dims": ["time", ["lat", "lon"]]}
    result = run("svd", input=given, save="vectors", output="out.zarr")
    axes = draw("out.zarr", "vh", {"member": 1, "component": 2}).axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("lon", "lat")
    assert (axes.collections[0].get_array()[::-1] == result.vh.values[1, 2].reshape(3, 4)).all()
    axes = draw("out.zarr", "u", {}).axes[0]
    assert axes.get_xlabel() == "time"
    assert ([field.time, result.u[0, :, 0]] == axes.lines[0].get_xydata().T).all()


def test_a_pattern_leaves_out_the_land():
    field = xr.DataArray(normal((6, 3, 4)), dims=["time", "y", "x"])
    sea = field.stack(place=["y", "x"]).reset_index("place").drop_isel(place=[1, 6])
    run("svd", input=sea, save="vh", output="out.zarr")
    shown = draw("out.zarr", "vh", {}).axes[0].collections[0].get_array()
    assert np.argwhere(shown.mask).tolist() == [[0, 1], [1, 2]]

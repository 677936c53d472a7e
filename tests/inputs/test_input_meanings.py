"""An input's numbers are taken for what they mean, however the input is named."""

import json
from pathlib import Path

import dask.array
import numpy as np
import pytest
import xarray as xr
import zarr
from matrices import normal

import gpuflow
from gpuflow import linalg

pytestmark = pytest.mark.filterwarnings("ignore:The data type")
DIMS = ("run", "y", "x")


def run(workflow="svd", **keys):
    return gpuflow.sweep({"workflow": workflow, **keys}, cluster="direct", quiet=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 0.01, "add_offset": 3.0, "_FillValue": -999},
        {"dtype": "float64", "_FillValue": -999.0},
    ],
)
def test_packed_values_are_decoded_by_every_route(zarr_format, encoding):
    stack = normal((3, 4, 4))
    stack[2, 1, 1] = np.nan
    data = xr.Dataset({"H": (DIMS, stack), "whole": (DIMS[1:], stack[0])})
    encodings = dict.fromkeys(data, encoding)
    data.to_zarr("p.zarr", zarr_format=zarr_format, encoding=encodings, consolidated=False)
    expected = np.linalg.svdvals(xr.open_zarr("p.zarr", consolidated=False).H.values[:2])
    for given in ("p.zarr/H", {"path": "p.zarr", "variable": "H"}):
        result = run(input=given)
        assert result.status.values.tolist() == [1, 1, 3]
        np.testing.assert_allclose(result.singular_value[:2], expected)
    for call in ("load('p.zarr', 'whole')", "load('p.zarr/whole')"):
        np.testing.assert_allclose(run(matrix=call).singular_value, expected[0])
    with pytest.raises(gpuflow.WorkflowError, match="missing values"):
        run(matrix="load('p.zarr', 'H')[0]")


def test_the_zeros_of_a_plain_array_are_not_missing():
    zarr.create_array("a.zarr", data=np.eye(2)[None], zarr_format=2, fill_value=0)
    assert run(input="a.zarr").singular_value.values.tolist() == [[1, 1]]


ROUTES = [{"input": "g.zarr"}, {"input": "g.zarr/H"}, {"matrix": "load('g.zarr', 'H')[0]"}]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("key", ["scale_factor", "add_offset", "missing_value"])
def test_packing_given_as_text_is_refused(route, key):
    group = zarr.open_group("g.zarr")
    group.create_array("H", data=np.ones((2, 2, 2)), dimension_names=DIMS, attributes={key: "0.1"})
    with pytest.raises(gpuflow.WorkflowError, match=f"{key} of H must be a number"):
        run(**route)


@pytest.mark.parametrize("route", ROUTES)
def test_chunks_in_undeclared_folders_are_not_read_as_zeros(route):
    zarr.open_group("g.zarr", zarr_format=2).create_array(
        "H",
        data=np.ones((2, 2, 2)),
        chunk_key_encoding={"name": "v2", "separator": "/"},
        attributes={"_ARRAY_DIMENSIONS": DIMS},
        fill_value=None,
    )
    assert run(**route).singular_value.max() == pytest.approx(2)
    metadata = json.loads((path := Path("g.zarr/H/.zarray")).read_text())
    del metadata["dimension_separator"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(gpuflow.WorkflowError, match="dimension_separator"):
        run(**route)


def test_a_linked_chunk_folder_is_read_and_watched():
    array = zarr.create_array("a.zarr", data=np.ones((2, 2, 2)), chunks=(1, 2, 2))
    Path("a.zarr/c").rename("chunks")
    Path("a.zarr/c").symlink_to("../chunks")
    Path("chunks/loop").symlink_to(".")
    assert run(input="a.zarr", output="out.zarr").singular_value.max() == pytest.approx(2)
    array[1] = 3
    with pytest.raises(gpuflow.WorkflowError, match="input differs"):
        run(input="a.zarr", output="out.zarr")


@pytest.mark.parametrize("dtype", [int, np.float32, complex])
@pytest.mark.parametrize("kind", [np.ma.asarray, dask.array.from_array])
def test_a_numpy_mask_marks_missing_entries(dtype, kind):
    stack = kind(np.ma.masked_equal(np.array([[[2, 0], [0, 1]], [[-999, 0], [0, 1]]], dtype), -999))
    assert run(input=stack).status.values.tolist() == [1, 3]
    with pytest.raises(gpuflow.WorkflowError, match="missing values"):
        run(operators={"A": stack[1]}, matrix="A")
    for call in (linalg.svdvals, lambda a: linalg.masked_matmul(a, a)):
        with pytest.raises(np.linalg.LinAlgError, match="NaN"):
            np.asarray(call(stack))
    np.testing.assert_allclose(linalg.svdvals(stack[:1]), [[2, 1]])


@pytest.mark.parametrize("layer", ["dense", "csr", "dia"])
def test_a_qobj_keeps_its_small_entries(layer):
    qutip = pytest.importorskip("qutip", reason="QuTiP, of the ci extra, is missing")
    with qutip.CoreOptions(auto_tidyup=False):
        operator = qutip.Qobj([[4e-24, 3e-24], [3e-24, -4e-24]]).to(layer)
    result = run("eig", structure="hermitian", operators={"H": operator}, matrix="H")
    np.testing.assert_allclose(result.eigenvalue * 1e24, [-5, 5])


def operands():
    days = np.array(["2020-01-01", "2020-01-02"], "M8[ns]")
    shared = {"s": ["x", "y"], "day": ("s", days), "k": [0.1, 0.2, 0.3]}
    a = xr.DataArray(normal((2, 4, 3)), shared, ("s", "m", "k"))
    return a, xr.DataArray(normal((2, 3, 5)), shared, ("s", "k", "n"))


def given(name, array, form):
    if form == "memory":
        return array
    epoch = {"units": "hours since 2000-01-01" if name == "a" else "days since 2019-01-01"}
    array.to_dataset(name=name).to_zarr(f"{name}.zarr", encoding={"day": epoch}, consolidated=False)
    return f"{name}.zarr" if form == "group" else f"{name}.zarr/{name}"


@pytest.mark.parametrize("form", ["group", "array", "memory"])
@pytest.mark.parametrize(
    "change",
    [
        lambda b: b.sel(s=["y", "x"]),
        lambda b: b.assign_coords(day=b.day + np.timedelta64(1, "D")),
        lambda b: b.assign_coords(k=b.k + 1),
        lambda b: b[:, ::-1].rename(k="other"),
    ],
)
def test_coordinates_that_disagree_are_refused(form, change):
    a, b = operands()
    with pytest.raises(gpuflow.WorkflowError, match="b: its coordinate"):
        run("masked_matmul", a=given("a", a, form), b=given("b", change(b), form))


@pytest.mark.parametrize("form", ["group", "array", "memory"])
def test_coordinates_that_agree_in_another_encoding_are_accepted(form):
    a, b = operands()
    b = b.assign_coords(k=b.k.astype("f"))
    result = run("masked_matmul", a=given("a", a, form), b=given("b", b, form))
    np.testing.assert_allclose(result["product"], a.values @ b.values)

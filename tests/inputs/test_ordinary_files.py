"""Files as their own programs write them give the right numbers, a flag, or the cause."""

import gzip
import json
import shutil
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import scipy.io
import xarray as xr
import zarr
from matrices import normal
from scipy import sparse

import gpuflow

STACK, DIMS = normal((3, 4, 4)).round(2), ("time", "y", "x")


def svd(given):
    workflow = {"workflow": "svd", "input": given}
    return gpuflow.sweep(workflow, output="out.zarr", overwrite=True, cluster="direct", quiet=True)


def assert_of(given, stack, status=1):
    result = svd(given).load()
    assert (result.status == status).all()
    good = result.status.values == 1
    np.testing.assert_allclose(
        result.singular_value.values[good], np.linalg.svdvals(stack)[good], atol=1e-5
    )
    return result


def netcdf(name, values, kind, written=slice(None), file_format="NETCDF4", **attributes):
    with netCDF4.Dataset(name, "w", format=file_format) as file:
        for dim, size in zip(DIMS, values.shape, strict=True):
            file.createDimension(dim, size)
        (variable := file.createVariable("H", kind, DIMS)).setncatts(attributes)
        variable[written] = values[written]
    return name


@pytest.mark.parametrize("kind", ["i2", "i4", "f4"])
@pytest.mark.parametrize(
    ("name", "file_format"), [("a.nc", "NETCDF3_CLASSIC"), ("a.nc", "NETCDF4"), ("a.h5", "NETCDF4")]
)
def test_what_was_never_written_is_missing(name, file_format, kind):
    assert_of(netcdf(name, STACK, kind, slice(2), file_format, scale_factor=0.01), STACK, [1, 1, 3])


@pytest.mark.parametrize("limits", [{"valid_range": [-9.0, 9.0]}, {"valid_min": -9.0}])
def test_what_is_outside_the_valid_range_is_missing(limits):
    stack = STACK - 99 * (np.arange(STACK.size) == 20).reshape(STACK.shape)
    assert_of(netcdf("a.nc", stack, "f8", **limits), STACK, [1, 3, 1])


def test_a_range_that_does_not_fit_the_type_is_not_passed_over():
    with pytest.raises(gpuflow.WorkflowError, match="valid_min not used"):
        svd(netcdf("a.nc", STACK, "f4", valid_min=-9.1))


def test_every_value_of_a_byte_counts():
    values = np.arange(208, 256).reshape(STACK.shape)
    assert_of(netcdf("a.nc", values, "u1"), values)
    assert_of(netcdf("a.h5", values.astype("u1").view("i1"), "i1", _Unsigned="true"), values)


def test_a_cut_netcdf_3_file_is_not_read_as_zeros():
    path = Path(netcdf("a.nc", STACK, "f8", file_format="NETCDF3_CLASSIC"))
    path.write_bytes(path.read_bytes()[:-24])
    with pytest.raises(gpuflow.WorkflowError, match="cannot be read"):
        svd("a.nc")


@pytest.mark.parametrize("options", [{"engine": "h5netcdf"}, {"auto_complex": True}])
def test_complex_netcdf(options):
    xr.Dataset({"H": (DIMS, stack := STACK + 1j * STACK[::-1])}).to_netcdf("a.nc", **options)
    assert_of("a.nc", stack)


def test_attributes_that_are_bytes_or_have_one_entry():
    values = np.arange(208, 256, dtype="u1").reshape(STACK.shape)
    with h5py.File("a.h5", "w") as file:
        file["H"] = values.view("i1")
        file["H"].attrs.update(scale_factor=[0.5], _Unsigned=np.bytes_("true"))
    assert_of("a.h5", values / 2)
    zarr.open_group("a.zarr").create_array(
        "H", data=values, dimension_names=DIMS, attributes={"scale_factor": [0.5]}
    )
    for given in ("a.zarr", "a.zarr/H"):
        assert_of(given, values / 2)


DAYS = pd.date_range("2020-01-01", periods=3, tz="Europe/Paris")
COORDINATES = {
    "months": (("time", [0.0, 1, 2], {"units": "months since 1982-01-01"}), [0, 1, 2]),
    "intervals": (pd.interval_range(0, 3), ["(0, 1]", "(1, 2]", "(2, 3]"]),
    "a time zone": (DAYS, DAYS.tz_convert(None).values),
    "categories": (pd.CategoricalIndex(["a", "b", "a"]), ["a", "b", "a"]),
    "NaN": (("time", [0, 1, 2], {"range": [np.nan, np.inf], "more": {"x": np.nan}}), [0, 1, 2]),
}


@pytest.mark.parametrize("name", COORDINATES)
def test_awkward_coordinates_reach_a_result_that_opens(name):
    given, expected = COORDINATES[name]
    result = assert_of(xr.DataArray(STACK, {"time": given}, DIMS), STACK)
    np.testing.assert_array_equal(result.time, expected)
    json.loads(Path("out.zarr/zarr.json").read_text(), parse_constant=pytest.fail)


def test_a_matrix_beside_numbers_and_vectors():
    members = {"H": STACK, "omega": 2.5, "levels": np.arange(4)}
    np.savez("a.npz", **members)
    scipy.io.savemat("a.mat", members | {"note": "text"})
    for name in ("a.npz", "a.mat"):
        assert_of(name, STACK)


def test_a_sparse_matrix_beside_a_number_in_matlab_7_3():
    matrix = sparse.csc_array(STACK[0, :3] * (STACK[0, :3] > 0))
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file["H/data"], file["H/ir"], file["H/jc"] = matrix.data, matrix.indices, matrix.indptr
        file["H"].attrs["MATLAB_sparse"], file["omega"] = 3, [[2.5]]
    with open("a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    assert_of("a.mat", matrix.toarray())


@pytest.mark.parametrize("number", ["1.5E+02", "1.5D+02", "1,5", "1.5+102"])
def test_a_number_in_matrix_market_is_read_whole_or_refused(number):
    text = f"%%MatrixMarket matrix coordinate real general\n% a note\n2 2 2\n1 1 {number}\n2 2 1\n"
    Path("A.MTX.GZ").write_bytes(gzip.compress(text.encode()))
    if "E" in number:
        assert_of("A.MTX.GZ", np.diag([150, 1]))
    else:
        with pytest.raises(gpuflow.WorkflowError, match="could not convert string"):
            svd("A.MTX.GZ")


def test_a_zipped_array_with_undeclared_folders_is_refused():
    encoding = {"name": "v2", "separator": "/"}
    zarr.create_array("a.zarr", data=STACK, zarr_format=2, chunk_key_encoding=encoding)
    assert_of(shutil.make_archive("a", "zip", "a.zarr"), STACK)
    metadata = json.loads((path := Path("a.zarr/.zarray")).read_text())
    path.write_text(json.dumps(metadata | {"dimension_separator": "."}))
    with pytest.raises(gpuflow.WorkflowError, match="dimension_separator"):
        svd(shutil.make_archive("a", "zip", "a.zarr"))


@pytest.mark.parametrize("is_part", [False, True])
@pytest.mark.parametrize("held", [{"H": STACK}, {"other": STACK}, {"H": STACK[:2]}])
def test_a_virtual_dataset_needs_all_of_its_source(held, is_part):
    with h5py.File("source.h5", "w") as file:
        file.update(held)
    source, rows = h5py.VirtualSource("source.h5", "H", STACK.shape), slice(int(is_part), 3)
    (layout := h5py.VirtualLayout(STACK[rows].shape, float))[:] = (
        source[rows] if is_part else source
    )
    with h5py.File("a.h5", "w") as file:
        file.create_virtual_dataset("H", layout)
    if held.get("H") is STACK:
        assert_of("a.h5", STACK[rows])
    else:
        with pytest.raises(gpuflow.WorkflowError, match="is missing from H"):
            svd("a.h5")

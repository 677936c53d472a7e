"""Each file format gives the same stack, and says the same about what is wrong with it."""

import pickle
import shutil
import sys
import warnings
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import scipy.io
import xarray as xr
from matrices import normal
from scipy import sparse

import gpuflow
from gpuflow.inputs import stack_sources

STACK = normal((4, 3, 5, 6)).real.copy()
DIMS = ("run", "time", "y", "x")


def svd(given, output=None, cluster="direct", **keys):
    workflow = {"workflow": "svd", "input": given, **keys}
    return gpuflow.sweep(workflow, backend="numpy", output=output, cluster=cluster, quiet=True)


def assert_of(result, stack, atol=1e-12):
    assert (result.status == 1).all()
    np.testing.assert_allclose(result.singular_value, np.linalg.svdvals(stack), atol=atol)


def to_zarr(data, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data.to_zarr(path, mode="w", **options)


def hdf5(stack, attributes=()):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("run/H", data=stack, chunks=True).attrs.update(attributes)
        file["notes"] = [1, 2]
    return {"path": "in.h5", "variable": "run/H"}


def netcdf(stack, attributes=(), group=None, **options):
    data = xr.Dataset({"H": (DIMS, stack, dict(attributes))})
    data.to_netcdf("in.nc", group=group, **{"engine": "h5netcdf", **options})
    return {"path": "in.nc", "variable": f"{group}/H"} if group else "in.nc"


def zarr_group(stack, attributes=()):
    to_zarr(xr.Dataset({"H": (DIMS, stack, dict(attributes))}), "in.zarr")
    return "in.zarr"


def zipped(stack, attributes=(), is_nested=False):
    zarr_group(stack, attributes)
    shutil.make_archive("in.zarr", "zip", *((".", "in.zarr") if is_nested else ("in.zarr",)))
    return "in.zarr.zip"


def npz(stack):
    np.savez_compressed("in.npz", H=stack, other=stack + 1)
    return {"path": "in.npz", "variable": "H"}


def matlab(stack):
    scipy.io.savemat("in.mat", {"run": {"H": stack}, "note": "text"})
    return {"path": "in.mat", "variable": "run/H"}


def matlab_hdf5(stack):
    """Version 7.3 is HDF5 behind a header, in column-major order."""
    stored = stack.T
    if stack.dtype.kind == "c":
        stored = np.rec.fromarrays([stored.real, stored.imag], names="real,imag")
    with h5py.File("in.mat", "w", userblock_size=512) as file:
        file["H"] = stored
    with open("in.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return "in.mat"


def tensors(stack):
    safetensors.numpy.save_file(
        {"layer.weight": stack, "layer.bias": stack[0, 0, 0]}, "in.safetensors"
    )
    return {"path": "in.safetensors", "variable": "layer.weight"}


PACKING = {
    "hdf5": hdf5,
    "netcdf": netcdf,
    "netcdf 3": lambda *x: netcdf(*x, engine="scipy"),
    "netcdf group": lambda *x: netcdf(*x, group="a/b"),
    "zarr": zarr_group,
    "zip": zipped,
    "zipped folder": lambda *x: zipped(*x, is_nested=True),
}
WRITERS = PACKING | {"npz": npz, "mat": matlab, "mat 7.3": matlab_hdf5, "safetensors": tensors}


@pytest.mark.parametrize("name", WRITERS)
def test_a_stack_is_read_in_parts_and_its_change_is_noticed(name):
    given = WRITERS[name](STACK)
    axis = svd(given).status.dims[0]
    assert_of(svd(given, "out.zarr", chunks={axis: 3}), STACK)
    assert_of(svd(given, "out.zarr"), STACK)
    WRITERS[name](STACK + (np.arange(STACK.size) == 200).reshape(STACK.shape))
    with pytest.raises(gpuflow.WorkflowError, match="holds a different run: input differs"):
        svd(given, "out.zarr")


@pytest.mark.parametrize("name", ["hdf5", "npz", "mat", "mat 7.3"])
def test_complex_entries(name):
    stack = STACK + 1j * STACK[::-1]
    assert_of(svd(WRITERS[name](stack)), stack)


@pytest.mark.parametrize("name", PACKING)
def test_packed_and_missing_values_are_decoded_alike(name):
    packed = (100 * STACK).astype(np.int16)
    packed[1, 2, 0, 0] = -999
    attributes = {"scale_factor": 0.01, "add_offset": 2.0, "_FillValue": np.int16(-999)}
    result = svd(PACKING[name](packed, attributes))
    assert np.argwhere(result.status.values != 1).tolist() == [[1, 2]]
    expected = np.linalg.svdvals(0.01 * packed[2:] + 2)
    np.testing.assert_allclose(result.singular_value[2:], expected, atol=1e-12)


@pytest.mark.parametrize("name", ["hdf5", "netcdf", "zip", "mat 7.3", "safetensors"])
def test_a_task_reads_only_its_own_part(name, monkeypatch):
    sizes, read = [], stack_sources.entries_of
    monkeypatch.setattr(
        stack_sources, "entries_of", lambda *x: sizes.append((found := read(*x)).size) or found
    )
    given = WRITERS[name](STACK)
    axis = svd(given).status.dims[0]
    sizes.clear()
    svd(given, chunks={axis: 1})
    assert (max(sizes), sum(sizes)) == (STACK.size // 4, STACK.size)


def test_workers_open_the_file_themselves():
    assert_of(svd(netcdf(STACK), cluster={"kind": "cpu", "workers": 1, "dashboard": "0"}), STACK)


def test_two_members_of_a_file_are_different_inputs():
    svd(given := npz(STACK), "out.zarr")
    with pytest.raises(gpuflow.WorkflowError, match="input differs"):
        svd(given | {"variable": "other"}, "out.zarr")


def test_bfloat16_counts_as_float32():
    result = svd(tensors(stack := STACK.astype(ml_dtypes.bfloat16)))
    assert result.singular_value.dtype == np.float32
    assert_of(result, stack.astype(float), atol=1e-5)


@pytest.mark.parametrize("convert", [np.asarray, sparse.coo_array])
def test_matrix_market(convert):
    matrix = STACK[0, 0, :, :5] + STACK[0, 0, :, :5].T
    scipy.io.mmwrite("in.mtx", convert(matrix), symmetry="symmetric")
    assert_of(svd("in.mtx"), matrix)
    assert_of(svd(None, matrix="load('in.mtx')"), matrix)


@pytest.mark.parametrize("name", ["hdf5", "npz", "mat", "mat 7.3", "safetensors"])
def test_load_takes_a_member(name):
    if name == "safetensors":
        safetensors.numpy.save_file({"H": STACK[0, 0]}, "in.safetensors")
    given = (
        {"path": "in.safetensors", "variable": "H"}
        if name == "safetensors"
        else WRITERS[name](STACK[0, 0])
    )
    arguments = given.values() if isinstance(given, dict) else [given]
    assert_of(svd(None, matrix=f"load({', '.join(map(repr, arguments))})"), STACK[0, 0])


@pytest.mark.parametrize("output", [None, "out.zarr"])
def test_joined_dimensions_can_be_unstacked(output):
    dates = np.arange("2000-01-01", 3, dtype="datetime64[D]").astype("datetime64[ns]")
    field = xr.DataArray(STACK, {"time": dates, "y": np.arange(5) / 2}, DIMS, name="H")
    field.transpose("x", "run", "time", "y").to_netcdf("in.nc", engine="h5netcdf")
    result = svd({"path": "in.nc", "dims": ["time", ["y", "x"]]}, output, save="vectors").compute()
    assert_of(result, STACK.reshape(4, 3, 30))
    np.testing.assert_array_equal(result.time, dates)
    patterns = result.vh.set_index(column=["y", "x"]).unstack()
    rebuilt = (result.u * result.singular_value).dot(patterns, dim="component")
    np.testing.assert_allclose(rebuilt.transpose("run", "row", "y", "x"), STACK, atol=1e-12)
    np.testing.assert_array_equal(patterns.y, field.y)


def test_dimensions_without_names_are_joined_by_position():
    np.save("in.npy", STACK)
    assert_of(
        svd({"path": "in.npy", "dims": [[-1, 0], 2]}), STACK.transpose(1, 3, 0, 2).reshape(3, 24, 5)
    )


class Trap:
    def __reduce__(self):
        return Path("ran").touch, ()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("table.csv", r"numpy.save\('table.npy', numpy.loadtxt\('table.csv', delimiter=\",\"\)\)"),
        ("model.pt", "it is a pickle, which is never read"),
        ("pickle.npy", "magic string is not correct"),
        ("objects.npz", "must hold numbers"),
        ("in.npz", "it holds H, other; name one with variable"),
        ({"path": "in.h5", "variable": "run/h"}, "did you mean 'run/H'"),
        ({"path": "in.nc", "variable": "nowhere/H"}, "cannot be read"),
        ({"path": "in.nc", "dims": ["time", ["y", "time"]]}, "with none twice"),
        ({"path": "in.nc", "dims": ["time", "z"]}, "must be two of run, time, y, x"),
        ("cut.h5", "cannot be read"),
        ("cut.safetensors", "cannot be read"),
        ("absent.nc", "does not exist"),
        ("absent.mtx", "does not exist"),
    ],
)
def test_refusals(given, cause):
    for write in (npz, hdf5, netcdf, tensors):
        write(STACK)
    Path("table.csv").write_text("1,2\n3,4\n")
    for name in ("model.pt", "pickle.npy"):
        Path(name).write_bytes(pickle.dumps(Trap()))
    np.savez("objects.npz", H=np.array([[Trap()]]))
    for suffix in ("h5", "safetensors"):
        Path(f"cut.{suffix}").write_bytes(Path(f"in.{suffix}").read_bytes()[:900])
    with pytest.raises(gpuflow.WorkflowError, match=cause):
        svd(given, "out.zarr")
    assert not Path("ran").exists()
    assert not Path("out.zarr").exists()


def test_a_missing_library_is_named(monkeypatch):
    given = tensors(STACK)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(gpuflow.WorkflowError, match="pip install safetensors"):
        svd(given)


def test_a_store_without_the_input_s_names_resumes_as_it_is(monkeypatch):
    """In a released store, an SVD's rows and columns have no such coordinates."""
    with monkeypatch.context() as patch:
        patch.setattr("gpuflow.inputs.stacks.side_names", lambda *_: ())
        before = svd(zarr_group(STACK), "out.zarr", save="vectors").compute()
    shutil.rmtree("out.zarr/status/c")
    xr.testing.assert_equal(svd("in.zarr", "out.zarr", save="vectors"), before)
    assert "y" in svd("in.zarr", save="vectors").coords

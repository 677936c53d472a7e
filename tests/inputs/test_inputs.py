"""The stacks that `input` reads."""

import shutil
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from commands import sweep
from matrices import normal, unmatched

import gpuflow

STACK = normal((4, 3, 5, 5))


def run(given, output=None, **keys):
    workflow = {"workflow": "eig", "input": given, **keys}
    return gpuflow.sweep(workflow, backend="numpy", output=output, cluster="direct", quiet=True)


def assert_of(result, stack, atol=1e-12):
    assert unmatched(result.eigenvalue.values, np.linalg.eigvals(stack)) < atol


def to_zarr(data, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        data.to_zarr("in.zarr", **options)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("dtype", "result_type"),
    [
        (">f8", "complex128"),
        ("<f4", "complex64"),
        ("float16", "complex64"),
        (">i2", "complex128"),
        ("bool", "complex128"),
    ],
)
def test_npy(order, dtype, result_type):
    stack = (4 * STACK).astype(dtype, order=order)
    np.save("in.npy", stack)
    result = run("in.npy", chunks={"batch_0": 3, "batch_1": 2})
    assert (result.eigenvalue.dims, result.eigenvalue.dtype) == (
        ("batch_0", "batch_1", "level"),
        result_type,
    )
    assert_of(result, stack.astype(float), 1e-5)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("chunks", [(1, 1, 5, 5), (3, 2, 2, 3)])
def test_zarr_arrays(version, chunks):
    zarr.create_array("in.zarr", data=STACK, chunks=chunks, zarr_format=version)
    assert_of(run("in.zarr"), STACK)


def test_a_group_without_dimension_names():
    zarr.create_group("in.zarr").create_array("only", data=STACK[0])
    assert run("in.zarr").eigenvalue.dims == ("batch", "level")


def test_a_single_matrix():
    np.save("in.npy", STACK[0, 0])
    assert_of(run("in.npy", "out.zarr"), STACK[0, 0])


def test_a_url():
    zarr.create_array("memory://stacks/in.zarr", data=STACK, overwrite=True)
    assert_of(run("memory://stacks/in.zarr"), STACK)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_random(dtype):
    generators = [np.random.default_rng([7, i]) for i in range(6)]
    parts = np.array([g.standard_normal((2, 4, 4)) for g in generators])
    stack = parts[:, 0] + 1j * parts[:, 1] * (dtype == "complex128")
    assert_of(
        run({"random": [2, 3, 4, 4], "dtype": dtype, "seed": 7}, chunks={"batch_1": 2}), stack, 1e-5
    )


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("output", [None, "out.zarr"])
def test_a_group_is_decoded_and_keeps_its_coordinates(version, output):
    field = STACK.round(3)
    field[2, 1, 0, 0] = np.nan
    coordinates = {
        "time": np.datetime64("2024-02-28", "ns") + np.arange(4) * np.timedelta64(1, "D"),
        "site": ["north", "süd", ""],
        "height-above-sea": ("site", [1, 2, 3], {"units": "m"}),
        "y": np.arange(5) / 2,
    }
    data = xr.Dataset({"field": (("time", "site", "y", "x"), field)}, coordinates)
    packing = {"field": {"dtype": "int16", "scale_factor": 1e-3, "_FillValue": -9999}}
    to_zarr(data.transpose("x", "time", "y", "site"), encoding=packing, zarr_format=version)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "1 point invalid")
        result = run({"path": "in.zarr", "dims": ["y", "x"]}, output).load()
    assert result.eigenvalue.dims == ("time", "site", "level")
    assert (result.time == data.time).all()
    assert result.site.values.tolist() == coordinates["site"]
    assert result["height-above-sea"].attrs == {"units": "m"}
    assert np.argwhere(result.status.values == 3).tolist() == [[2, 1]]
    assert_of(result.isel(time=[0, 1, 3]), field[[0, 1, 3]])


def test_each_input_chunk_is_read_once(monkeypatch):
    zarr.create_array("in.zarr", data=normal((700, 40, 40)), chunks=(300, 16, 40))
    reads, get = Counter(), zarr.storage.LocalStore.get

    async def counting(self, key, *args, **kwargs):
        reads[key] += key.startswith("c/")
        return await get(self, key, *args, **kwargs)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", counting)
    assert run("in.zarr", "out.zarr").status.chunks == ((300, 300, 100),)
    assert sorted((+reads).values()) == [1] * 9


@pytest.mark.parametrize("name", ["in.npy", "in.zarr"])
def test_a_changed_input_is_noticed_and_a_copied_one_is_not(name):
    def save(stack):
        if name == "in.npy":
            np.save(name, stack)
        else:
            zarr.create_array(name, data=stack, overwrite=True)

    save(STACK)
    text = f"workflow: eig\ninput: {name}\n"
    assert sweep(text).exit_code == 0
    save(STACK)
    assert "nothing left to compute" in sweep(text).output
    save(STACK + np.eye(5)[-1] * 1e-9)
    done = sweep(text)
    assert (done.exit_code, "input differs" in done.output) == (2, True)


def test_a_large_input_is_recognised_without_reading_it(monkeypatch):
    monkeypatch.setattr("gpuflow.inputs.snapshots._MOST_BYTES_HASHED", 0)
    monkeypatch.delattr("gpuflow.inputs.snapshots._digest")
    np.save("in.npy", STACK)
    text = "workflow: eig\ninput: in.npy\n"
    assert [sweep(text).exit_code for _ in range(2)] == [0, 0]
    np.save("in.npy", -STACK)
    assert sweep(text).exit_code == 2


@pytest.mark.parametrize(
    "given", [{"path": "first.zarr", "variable": "eigenvector"}, "first.zarr/eigenvector"]
)
def test_the_missing_points_of_an_unfinished_store_stay_flagged(given):
    run(STACK, "first.zarr", save="vectors", chunks={"batch_0": 1})
    shutil.rmtree("first.zarr/status/c/2")  # its vectors were written, but not vouched for
    assert run(given).status[:, 0].values.tolist() == [1, 1, 3, 1]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("absent.npy", "does not exist"),
        ("absent.zarr", "does not exist"),
        ("line.npy", "at least two dimensions"),
        ("empty.npy", "is empty"),
        ("text.npy", "must hold numbers"),
        ("objects.npy", "must hold numbers"),
        ("cut.npy", "cannot be read"),
        ("case.yaml", "is no folder, nor named .npy"),
        ("folder", "cannot be read"),
        ("in.zarr", "it holds first, second; name one with variable"),
        ("{path: in.zarr, variable: frist}", "did you mean 'first'"),
        ("{path: in.zarr, variable: first, dims: [y, z]}", "dims must be two of level, y, x"),
        ("{path: in.zarr, variable: first}", "'level' would clash"),
        ("hidden.zarr", "names like '__run'"),
        ("{path: good.npy, dims: [y, x]}", "have no names"),
        ("{path: good.npy, variable: x}", "a single array"),
        ("{path: good.npy, seed: 1}", "but has path, seed"),
        ("{pth: good.npy}", "did you mean 'path'"),
        ("{random: [100000, 100000]}", "over the limit"),
        ("{random: [2, 2], dtype: int8}", "must be 'float16'"),
        ("3", "must be a path or a mapping"),
    ],
)
def test_refusals(given, cause):
    arrays = {
        "line": np.zeros(3),
        "empty": np.zeros((0, 2, 2)),
        "text": [["a"]],
        "objects": [[None]],
        "good": STACK,
    }
    for name, array in arrays.items():
        np.save(name, array)
    Path("cut.npy").write_bytes(Path("good.npy").read_bytes()[:-8])
    Path("folder").mkdir()
    hidden = xr.Dataset({"a": (("__run", "y", "x"), STACK[0])}, {"__run": [1, 2, 3]})
    hidden.to_zarr("hidden.zarr", zarr_format=2)
    to_zarr(xr.Dataset(dict.fromkeys(("first", "second"), (("level", "y", "x"), STACK[0]))))
    done = sweep(f"workflow: eig\ninput: {given}\n")
    assert (done.exit_code, cause in done.output) == (2, True), done.output
    assert "case.yaml:2" in done.output
    assert not Path("case.zarr").exists()


def test_the_output_cannot_be_the_input():
    zarr.create_array("case.zarr", data=STACK)
    assert "overlaps the input" in sweep("workflow: eig\ninput: case.zarr\n", "--overwrite").output


def test_workers_read_their_own_parts():
    to_zarr(xr.Dataset({"field": (("run", "site", "y", "x"), STACK)}, {"site": list("abc")}))
    workflow = {"workflow": "eig", "input": "in.zarr", "chunks": {"run": 1}}
    result = gpuflow.sweep(workflow, output="out.zarr", cluster="cpu", workers=2, quiet=True)
    assert_of(result, STACK)


def test_a_damaged_input_chunk_fails_only_its_own_task():
    zarr.create_array(
        "in.zarr", data=STACK, chunks=(1, 3, 5, 5), compressors=zarr.codecs.Crc32cCodec()
    )
    Path("in.zarr/c/3/0/0/0").write_bytes(bytes(604))
    done = sweep("workflow: eig\ninput: in.zarr\nchunks: {batch_0: 1}\n")
    assert (done.exit_code, "checksum" in done.output) == (1, True)
    status = xr.open_zarr("case.zarr").status[:, 0].values
    assert (status[0], status[3]) == (1, 0)

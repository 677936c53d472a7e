"""DataArrays, Datasets and Dask arrays as inputs."""

import tracemalloc

import dask.array
import h5py
import numpy as np
import pytest
import xarray as xr
from commands import files_of
from matrices import normal

import gpuflow
from gpuflow.engine import input_matching

STACK = normal((8, 4, 5)).real.copy()
LABELLED = xr.DataArray(STACK, {"time": np.arange(8) / 4, "y": list("abcd")}, ("time", "y", "x"))


def svd(given, chunks=None, cluster="direct", **options):
    workflow = {"workflow": "svd", "input": given, "chunks": chunks, "save": "vectors"}
    return gpuflow.sweep(workflow, backend="numpy", cluster=cluster, quiet=True, **options)


def assert_of(result, stack):
    np.testing.assert_allclose(result.singular_value, np.linalg.svdvals(stack), atol=1e-12)


@pytest.mark.parametrize("output", [None, "out.zarr"])
@pytest.mark.parametrize(
    "convert", [lambda x: x, lambda x: x.chunk(time=3), lambda x: x.to_dataset(name="H")]
)
def test_names_and_coordinates_are_kept(convert, output):
    result = svd(convert(LABELLED), output=output)
    assert_of(result, STACK)
    assert result.u.dims == ("time", "row", "component")
    assert result.time.values.tolist() == LABELLED.time.values.tolist()
    assert result.u.swap_dims(row="y").y.values.tolist() == list("abcd")
    assert result.vh.x.values.tolist() == list(range(5))


def test_a_dry_run_computes_nothing_and_a_run_each_chunk_once():
    seen = []
    lazy = dask.array.from_array(STACK, (2, 4, 5))
    lazy = lazy.map_blocks(lambda x: seen.append(len(x)) or x, meta=STACK[:0])
    svd(LABELLED.copy(data=lazy), dry_run=True, output="out.zarr")
    assert seen == []
    assert_of(svd(LABELLED.copy(data=lazy), output="out.zarr"), STACK)
    assert seen == [2] * 4


def test_memory_does_not_grow_with_a_lazy_input():
    def peak_bytes(count):
        lazy = dask.array.random.default_rng(0).random((count, 256, 4), chunks=(100, 256, 4))
        workflow = {"workflow": "svd", "input": lazy, "chunks": {"batch": 100}}
        tracemalloc.start()
        gpuflow.sweep(
            workflow, output=f"{count}.zarr", backend="numpy", cluster="direct", quiet=True
        )
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak_bytes(100)
    small = peak_bytes(2000)
    assert peak_bytes(20_000) < small + 2000 * 256 * 4 * 8 / 2


def test_workers_compute_their_own_parts():
    lazy = LABELLED.chunk(time=3).map_blocks(lambda x: 2 * x)
    assert_of(svd(lazy, cluster={"kind": "cpu", "workers": 1, "dashboard": "0"}), 2 * STACK)


def test_an_array_over_an_open_file_is_read_here():
    with h5py.File("in.h5", "w") as file:
        lazy = dask.array.from_array(file.create_dataset("H", data=STACK), (2, 4, 5))
        assert_of(svd(lazy), STACK)


@pytest.mark.parametrize("chunks", [None, {}])
def test_an_earlier_result_keeps_its_flags(chunks):
    stack = STACK.copy()
    stack[3, 0, 0] = np.nan
    svd(LABELLED.copy(data=stack), output="first.zarr")
    first = xr.open_zarr("first.zarr", chunks=chunks)
    first["status"] = first.status.where(first.time != 0, 2)
    for earlier in (first, first.compute()):
        result = svd({"path": earlier, "variable": "u"})
        assert np.flatnonzero(result.status != 1).tolist() == [0, 3]


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x.chunk(time=2)])
def test_a_resume_needs_the_same_entries(convert):
    svd(convert(LABELLED), {"time": 2}, output="out.zarr")
    before = files_of("out.zarr")
    assert_of(svd(convert(LABELLED), output="out.zarr"), STACK)
    with pytest.raises(gpuflow.WorkflowError, match=r"different run: (the )?input differs"):
        svd(convert(LABELLED.where(LABELLED.time != 1, 0)), output="out.zarr")
    assert files_of("out.zarr") == before


def test_a_change_that_the_driver_does_not_sample_is_found_by_its_task(monkeypatch):
    monkeypatch.setattr(input_matching, "_MOST_CHUNKS_COMPARED", 1)
    svd(LABELLED.chunk(time=2), {"time": 2}, output="out.zarr")
    changed = LABELLED.where(LABELLED.time != 1, 0)
    with pytest.warns(UserWarning, match="the input has changed at 2 points"):
        assert_of(svd(changed.chunk(time=2), output="out.zarr"), changed.values)


def test_a_name_that_clashes_with_a_result_is_refused():
    given = {"path": LABELLED.rename(time="component"), "dims": ["x", "y"]}
    with pytest.raises(gpuflow.WorkflowError, match="its 'component' would clash"):
        svd(given)

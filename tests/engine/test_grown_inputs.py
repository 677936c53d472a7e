"""`--reuse` with an input that has grown."""

import shutil

import numpy as np
import pytest
import xarray as xr
from commands import sweep
from matrices import normal

import gpuflow
from gpuflow.engine import input_matching

STACK = normal((9, 4, 3, 3))
SVD = "workflow: svd\ninput: in.npy\nchunks: {batch_0: 2, batch_1: 3}\n"


def grow(before, after, text=SVD, new_text=None):
    np.save("in.npy", before)
    assert sweep(text, "-o", "old.zarr").exit_code == 0
    np.save("in.npy", after)
    return sweep(new_text or text, "--reuse", "old.zarr")


def assert_right(stack):
    found = xr.open_zarr("case.zarr").singular_value
    np.testing.assert_allclose(found, np.linalg.svdvals(stack), atol=1e-12)


@pytest.mark.parametrize("old", [np.s_[:5], np.s_[4:], np.s_[:, :2], np.s_[2:, :3], np.s_[:]])
def test_it_may_grow_at_either_end_of_any_dimension(old):
    ran = grow(STACK[old], STACK, new_text=SVD.replace("2,", "4,"))
    assert f"{STACK[old].size // 9} points reused" in ran.output
    assert_right(STACK)


def test_a_masked_product_with_a_shared_operand():
    np.save("b.npy", STACK[0, 0])
    ran = grow(STACK[:5], STACK, "workflow: masked_matmul\na: in.npy\nb: b.npy\n")
    assert "20 points reused" in ran.output
    np.testing.assert_allclose(
        xr.open_zarr("case.zarr")["product"], STACK @ STACK[0, 0], atol=1e-12
    )
    np.save("b.npy", STACK[0, 1])
    ran = sweep(
        "workflow: masked_matmul\na: in.npy\nb: b.npy\n", "--reuse", "old.zarr", "--overwrite"
    )
    assert "its input had other entries" in ran.output


def test_a_lazy_input_with_dates(capsys):
    dates = np.arange("2000-01", 9, dtype="datetime64[M]").astype("datetime64[ns]")
    field = xr.DataArray(STACK[:, 0], {"time": dates}, ("time", "y", "x")).chunk(time=2)
    gpuflow.sweep({"workflow": "svd", "input": field[3:]}, output="old.zarr", cluster="direct")
    result = gpuflow.sweep({"workflow": "svd", "input": field}, reuse="old.zarr", cluster="direct")
    assert "6 points reused" in capsys.readouterr().out
    np.testing.assert_allclose(result.singular_value, np.linalg.svdvals(STACK[:, 0]), atol=1e-12)
    np.testing.assert_array_equal(result.time, dates)


def changed_at(index):
    stack = STACK.copy()
    stack[index] *= -1
    return stack


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        (changed_at((3, 0, 0, 0)), "its input had other entries at batch_0[2:4] batch_1[0:3]"),
        (STACK[:4], "the input has shrunk along batch_0, from 5 to 4"),
        (STACK[:, :, :2, :2], "rank was 3 and is 2"),
        (STACK.astype(np.complex64), "another shape or type: (3,) of float64, not (3,) of float32"),
        (
            STACK[None],
            "other names or another order: batch_0, batch_1, not batch_0, batch_1, batch_2",
        ),
    ],
)
def test_it_says_why_not(after, cause):
    ran = grow(STACK[:5].astype(complex), after.astype(np.result_type(after, np.complex64)))
    assert (cause in ran.output, ran.exit_code) == (True, 2), ran.output


def test_a_store_without_checksums_serves_only_the_same_input():
    assert grow(STACK[:5], STACK[:5]).exit_code == 0
    shutil.rmtree("old.zarr/status/inputs")
    assert "20 points reused" in sweep(SVD, "--reuse", "old.zarr", "--overwrite").output
    np.save("in.npy", STACK)
    assert "keeps no checksums" in sweep(SVD, "--reuse", "old.zarr", "--overwrite").output


def test_each_task_compares_what_it_copies(monkeypatch):
    monkeypatch.setattr(input_matching, "_MOST_CHUNKS_COMPARED", 1)
    ran = grow(STACK[:5], after := changed_at((3, 0, 0, 0)))
    assert "14 points reused" in ran.output
    assert "the input has changed at 6 points" in ran.output
    assert_right(after)

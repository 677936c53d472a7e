"""`workflow: attention`"""

import ml_dtypes
import numpy as np
import pytest
import xarray as xr
from commands import sweep
from matrices import attention_reference, normal

import gpuflow

ROW, COLUMN = np.ogrid[:21, :37]


def run(backend="numpy", output=None, **keys):
    workflow = {"workflow": "attention", **keys}
    return gpuflow.sweep(workflow, backend=backend, output=output, cluster="direct", quiet=True)


def stacks(dtype="float64"):
    shapes = {"q": (3, 4, 21, 8), "k": (3, 2, 37, 8), "v": (3, 2, 37, 5)}
    return {key: normal(x, seed=k).astype(dtype) for k, (key, x) in enumerate(shapes.items())}


@pytest.mark.parametrize("chunks", [{}, {"batch_0": 2, "batch_1": 3}])
def test_groups_masks_bias_and_slopes_however_the_heads_are_cut(any_backend, chunks):
    given, lengths, bias = stacks(), np.array([[37], [20], [0]]), normal((4, 1, 37))
    np.save("lengths.npy", lengths)
    mask = [
        {"pattern": "band", "after": 0, "align": "end"},
        {"pattern": "lengths", "path": "lengths.npy"},
    ]
    kept, slopes = (COLUMN <= ROW + 16) & (lengths[..., None, None] > COLUMN), [0.5, 0.25, 0.125, 0]
    expected = attention_reference(**given, kept=kept, scale=0.5, bias=bias, alibi=slopes)
    given["k"][1, :, 20:], given["v"][2] = np.nan, np.nan  # no row keeps these
    result = run(
        any_backend, **given, mask=mask, scale="1/2", bias=bias, alibi=slopes, chunks=chunks
    )
    assert result.attention.dims == ("batch_0", "batch_1", "row", "column")
    np.testing.assert_allclose(result.attention, expected, atol=1e-13)


@pytest.mark.parametrize(
    ("dtype", "stored", "bound"),
    [
        ("float32", "float32", 4e-6),
        ("float16", "float16", 4e-3),
        (ml_dtypes.bfloat16, "float32", 4e-2),
    ],
)
def test_the_type_of_the_result(backend, dtype, stored, bound):
    result = run(backend, output="case.zarr", **(given := stacks(dtype)))
    assert result.attention.dtype == stored
    np.testing.assert_allclose(result.attention, attention_reference(**given), atol=bound)


def test_nan_in_a_kept_key_flags_only_the_heads_that_use_it():
    given = stacks()
    given["k"][1, 1, 5, 0] = np.nan
    for key, x in given.items():
        np.save(f"{key}.npy", x)
    assert sweep("workflow: attention\nq: q.npy\nk: k.npy\nv: v.npy\n").exit_code == 3
    result = xr.open_zarr("case.zarr")
    assert np.argwhere(result.status.values != 1).tolist() == [[1, 2], [1, 3]]
    assert (result.attention.isnull().any(["row", "column"]) == (result.status == 3)).all()


def test_the_queries_name_the_result():
    given = stacks()
    dims = ["sample", "head", "token", "feature"]
    given["q"] = xr.DataArray(given["q"], {"sample": [5, 6, 7], "token": np.arange(21) + 100}, dims)
    result = run(**given)
    assert result.attention.dims == ("sample", "head", "row", "column")
    assert (result["sample"].values[0], result.row.values[0]) == (5, 100)


@pytest.mark.parametrize(
    "change", [{"scale": 1}, {"alibi": [1] * 4}, {"mask": {"pattern": "band", "after": 3}}]
)
def test_a_store_of_another_problem_is_not_resumed(change):
    run(output="case.zarr", **stacks())
    with pytest.raises(gpuflow.WorkflowError, match=next(iter(change))):
        run(output="case.zarr", **stacks(), **change)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (
            {"k": np.ones((3, 3, 37, 8)), "v": np.ones((3, 3, 37, 5))},
            r"\(3, 4, 21, 8\).*\(3, 3, 37, 8\)",
        ),
        ({"v": np.ones((3, 2, 36, 5))}, r"\(3, 2, 36, 5\)"),
        ({"bias": np.ones((21, 36))}, r"bias.*\(21, 36\)"),
        ({"alibi": [1, 2]}, "alibi.*4"),
        ({"q": np.ones((3, 4, 21, 8), complex)}, "q: it must hold real numbers"),
    ],
)
def test_what_does_not_fit_is_refused(keys, cause):
    with pytest.raises(gpuflow.WorkflowError, match=cause):
        run(**stacks() | keys)

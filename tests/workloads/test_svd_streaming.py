"""`workflow: svd` with one side's vectors alone, and with matrices that are read in blocks."""

import dask.array
import numpy as np
import pytest
import xarray as xr
from matrices import dagger, normal

import gpuflow
from gpuflow import limits
from gpuflow.inputs import stacks
from gpuflow.linalg.dense.svd import streaming


def run(backend="numpy", output=None, **keys):
    workflow = {"workflow": "svd", **keys}
    return gpuflow.sweep(workflow, backend=backend, output=output, cluster="direct", quiet=True)


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(streaming, "LEAST_ENTRIES", 100)
    monkeypatch.setattr(stacks, "_LEAST_IN_A_BLOCK", 100)
    monkeypatch.setattr(limits, "ARRAY_ENTRIES", 1000)


@pytest.mark.parametrize("side", ["u", "vh"])
def test_one_side_alone(backend, side):
    a = normal((3, 6, 4))
    result, both = (run(backend, input=a, rank=2, save=x) for x in (side, ["u", "vh"]))
    xr.testing.assert_allclose(result, both[["singular_value", side, "status"]])


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(("dtype", "is_wide"), [("float32", False), ("complex128", True)])
def test_matrices_past_the_limit_are_read_in_blocks(backend, dtype, is_wide):
    field = normal((3, 50, 7, 4), dtype)
    field[1, 49, 6, 3] = np.inf
    data = xr.DataArray(field, dims=["member", "lat", "lon", "time"], name="field")
    data.chunk(member=1, lat=3).to_zarr("field.zarr", consolidated=False)
    dims = [["lat", "lon"], "time"][:: -1 if is_wide else 1]
    with pytest.warns(UserWarning, match="invalid"):
        result = run(backend, input={"path": "field.zarr", "dims": dims}, rank=2, save="vectors")
    assert "one block at a time" in result.solvers[0]
    assert result.status.values.tolist() == [1, 3, 1]
    u, values, vh = (result[x].values for x in ("u", "singular_value", "vh"))
    assert all(np.isnan(x[1]).all() for x in (u, values, vh))
    assert (u.dtype, values.dtype) == (dtype, np.finfo(dtype).dtype)
    a = field[::2].reshape(2, 350, 4)
    left, expected, right = np.linalg.svd(a.swapaxes(1, 2) if is_wide else a, full_matrices=False)
    best = left[..., :2] * expected[:, None, :2] @ right[:, :2]
    bound = 1000 * np.finfo(dtype).eps  # the largest value is about 25, and the gaps about 1
    np.testing.assert_allclose(u[::2] * values[::2, None] @ vh[::2], best, atol=bound)
    assert abs(dagger(u[::2]) @ u[::2] - np.eye(2)).max() < bound


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_a_lazy_streamed_matrix_is_known_by_its_entries_whatever_its_chunks(axes):
    a = normal((400, 4))

    def lazy(rows):
        return dask.array.from_array(a, chunks=(rows, 4)).transpose(axes)

    result = run(input=lazy(50), output="case.zarr")
    np.testing.assert_allclose(result.singular_value, np.linalg.svdvals(a))
    run(input=lazy(80), output="case.zarr")
    a[-1, -1] = 0
    with pytest.raises(gpuflow.WorkflowError, match="input"):
        run(input=lazy(50), output="case.zarr")


@pytest.mark.usefixtures("small_limits")
def test_vectors_past_the_limit_are_refused():
    with pytest.raises(gpuflow.WorkflowError, match=r"1,600 entries.*lower rank, or save only vh"):
        run(input=normal((400, 4)), save="u")

"""`gpuflow.linalg` returns DataArrays for DataArrays, and tensors for tensors."""

import numpy as np
import pytest
import xarray as xr
from matrices import normal

from gpuflow import linalg
from gpuflow.linalg.containers import unwrapped

STACK = normal((3, 4, 4)).real.copy()
LABELLED = xr.DataArray(STACK, {"time": [1, 2, 4], "y": list("abcd")}, ("time", "y", "x"))
EITHER = pytest.mark.parametrize("a", [LABELLED, LABELLED.chunk(time=2)], ids=["loaded", "lazy"])


@EITHER
def test_factors_multiply_by_name(a):
    u, s, vh = linalg.svd(a)
    assert (u.chunks is None) == (a.chunks is None)
    xr.testing.assert_allclose((u * s).dot(vh, dim="component").transpose(*a.dims), a)


@EITHER
def test_vectors_lie_along_the_rows(a):
    w, v = linalg.eig(a)
    assert (w.dims, v.dims) == (("time", "level"), ("time", "y", "level"))
    np.testing.assert_allclose(STACK @ v.values, (v * w).values, atol=1e-12)


@EITHER
def test_a_product_has_both_operands_names(a):
    product = linalg.masked_matmul(a, a, transpose_b=True)
    assert (product.dims, product.y_.values.tolist()) == (("time", "y", "y_"), list("abcd"))
    np.testing.assert_allclose(product, STACK @ STACK.mT, atol=1e-12)
    with pytest.raises(ValueError, match="the coordinate 'time' differs"):
        linalg.masked_matmul(a, a[::-1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_are_taken_and_returned_without_a_copy(device):
    torch = pytest.importorskip("torch")
    a = torch.tensor(STACK, device=device)
    inside = unwrapped(a)
    assert (inside.ctypes.data if device == "cpu" else inside.data.ptr) == a.data_ptr()
    u, s, vh = linalg.svd(a)
    torch.testing.assert_close(u * s[:, None] @ vh, a)
    w, v = linalg.eig(a)
    torch.testing.assert_close(a.to(v.dtype) @ v, v * w[:, None])
    torch.testing.assert_close(linalg.masked_matmul(a, a, a[0] > 0), a @ a * (a[0] > 0))
    torch.testing.assert_close(linalg.to_dense(linalg.masked_matmul(a, a, layout="blocks")), a @ a)


CALLS = {
    **{name: getattr(linalg, name) for name in ("eig", "eigvals", "eigh", "eigvalsh", "eig_unitary", "svd", "svdvals")},
    "metric": lambda x: linalg.eigh(x.detach(), x),
    "queries": lambda x: linalg.attention(x, x.detach(), x.detach()),
    "values in 16 bits": lambda x: linalg.attention(*[x.detach().bfloat16()] * 2, x.bfloat16()),
    "bias": lambda x: linalg.attention(*[x.detach()] * 3, bias=x),
    "alibi": lambda x: linalg.attention(*[x.detach()] * 3, alibi=x[0, 0, :1]),
    "temperature": lambda x: linalg.attention(*[x.detach()] * 3, scale=x[0, 0, 0]),
    "product": lambda x: linalg.masked_matmul(x.detach(), x),
    "scale": lambda x: linalg.masked_matmul(x.detach(), x.detach(), scale=x[0, 0, 0]),
    "blocks": lambda x: linalg.to_dense(linalg.Blocks(x, np.zeros(1, int), np.zeros(1, int), (16, 16))),
}  # fmt: skip
WITHOUT_GRADIENTS = ("eig", "eigvals", "eigh", "eig_unitary", "svd", "metric", "blocks")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("call", CALLS)
def test_a_gradient_is_never_dropped_silently(call, device):
    torch = pytest.importorskip("torch")
    weights = torch.eye(16, device=device)[None].requires_grad_()
    if call in WITHOUT_GRADIENTS:
        with pytest.raises(ValueError, match="requires a gradient"):
            CALLS[call](weights)
    else:
        assert CALLS[call](weights).requires_grad
    with torch.no_grad():
        assert CALLS[call](weights) is not None


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("name", ["attention", "masked_matmul"])
def test_a_call_that_is_repeated_on_the_gpu_sees_each_new_argument(library, name):
    xp, mask = pytest.importorskip(library), {"pattern": "band", "before": 9, "after": 0}
    stacks = np.random.default_rng(0).standard_normal((3, 2, 48, 48), np.float32)

    def call(x, **options):
        arguments = x if name == "attention" else x[:2]
        return getattr(linalg, name)(*arguments, mask, **options)

    def on_gpu(x):
        return xp.asarray(x, **({"device": "cuda"} if library == "torch" else {}))

    def assert_same(given, expected, **options):
        found = call(given, **options)
        assert type(found) is type(given)
        np.testing.assert_allclose(np.array(found.tolist()), call(expected, **options), atol=3e-5)

    for change in ({}, {"before": 20}):
        mask |= change
        assert_same(on_gpu(stacks), stacks)
        assert_same(on_gpu(stacks + 1), stacks + 1, scale=0.25)
        assert_same(on_gpu(stacks).swapaxes(2, 3), stacks.swapaxes(2, 3))
    with xp.cuda.stream(xp.cuda.Stream()) if library == "torch" else xp.cuda.Stream():
        assert_same(on_gpu(stacks) * 0.5, stacks * 0.5)
    stacks[0, 1, 5, 5] = np.nan
    assert_same(on_gpu(stacks), stacks, errors="nan")
    with pytest.raises(np.linalg.LinAlgError, match=r"index \[1\]"):
        call(on_gpu(stacks))

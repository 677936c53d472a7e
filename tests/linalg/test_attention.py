"""Attention, held against its definition in double precision."""

import tracemalloc
from contextlib import nullcontext

import dask.array
import emulated_cuda
import ml_dtypes
import numpy as np
import pytest
import xarray as xr
from masks import entries, random_mask
from matrices import attention_reference, normal, on_host

from gpuflow.backends.choice import open_backend
from gpuflow.linalg import attention
from gpuflow.linalg.attending import function, solving

# In roundings of the largest value. Those of 16 bits round the weights as well as the result.
BOUNDS = {
    "float16": 2 * 2**-11,
    "bfloat16": 2 * 2**-8,
    "float32": 24 * 2**-24,
    "float64": 48 * 2**-53,
}
WAYS = [
    "numpy",
    "emulated",
    pytest.param("cupy", marks=pytest.mark.gpu),
    pytest.param("cupy without kernels", marks=pytest.mark.gpu),
]
CAUSAL = {"causal": True}


@pytest.fixture(params=WAYS)
def attend(request, monkeypatch):
    """`attention` on NumPy arrays, computed in one way, into a result that is NaN beforehand."""
    name = request.param.split()[0]
    if name == "emulated" and emulated_cuda.COMPILER is None:
        pytest.skip("emulating CUDA needs g++")
    backend = emulated_cuda.EmulatedBackend(90, 2**17) if name == "emulated" else open_backend(name)
    if request.param != name:
        monkeypatch.setattr(backend, "launcher", None)

    def fill(operands, out, backend, original=solving.fill):
        out.view(np.uint8)[...] = 255
        invalid, method = original(operands, out, backend)
        assert (method != solving.PANELS) == (backend.launcher is not None)
        return invalid, method

    def now(*arguments, original=function._now):
        return on_host(original(*arguments))

    monkeypatch.setattr(solving, "fill", fill)
    monkeypatch.setattr(function, "backend_for", lambda _: nullcontext(backend))
    monkeypatch.setattr(function, "_now", now)
    return attention


def assert_close(found, expected, v):
    assert (found.shape, found.dtype) == (expected.shape, v.dtype)
    found = found.astype(float)
    assert not found[expected == 0].any()
    assert abs(found - expected).max() <= BOUNDS[v.dtype.name] * np.nanmax(abs(v.astype(float)))


def operands(q, k, v, dtype="float32", seed=0):
    dtype = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    return [normal(x, "float64", seed + n).astype(dtype) for n, x in enumerate((q, k, v))]


# Each line is one compilation, so several seeds share it.
@pytest.mark.parametrize(
    ("dtype", "key_size", "value_size", "extra"),
    [
        ("float32", 16, 16, ""),
        ("float32", 40, 7, "bias"),
        ("float16", 64, 64, "alibi"),
        ("float16", 5, 24, ""),
        ("bfloat16", 24, 40, "bias alibi"),
        ("float64", 6, 18, "bias alibi"),
    ],
)
def test_random_shapes_and_masks(attend, dtype, key_size, value_size, extra):
    for seed in range(key_size * 10, key_size * 10 + 5):
        generator = np.random.default_rng(seed)
        m, n = generator.choice([1, 7, 16, 64, 70, 130], 2).tolist()
        groups = int(generator.choice([1, 2, 4]))
        shapes = (2, 4, m, key_size), (2, groups, n, key_size), (groups, n, value_size)
        q, k, v = operands(*shapes, dtype, seed)
        mask = random_mask(generator, (m, n), ((), (4,), (2, 1))) if seed % 5 else None
        options = {"scale": None if seed % 2 else -0.1}
        if "alibi" in extra:
            options["alibi"] = [0.5, 0.1, 0, 0.01]
        if "bias" in extra:
            bias = normal(
                [(m, n), (2, 1, 1, n), (4, m, 1), (2, 4, m, n), (n,)][seed % 5], "f", seed
            )
            options["bias"] = np.where(bias < -1, -np.inf, bias)
        expected = attention_reference(q, k, v, entries(mask, (m, n)), **options)
        assert_close(attend(q, k, v, mask, **options), expected, v)


@pytest.mark.parametrize(
    ("dtype", "key_size", "value_size"),
    [("float32", 256, 256), ("float16", 255, 129), ("float64", 128, 80)],
)
def test_large_heads(attend, dtype, key_size, value_size):
    q, k, v = operands((19, key_size), (85, key_size), (85, value_size), dtype)
    assert_close(attend(q, k, v), attention_reference(q, k, v), v)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 32, 48, 80, 96, 128, 200, 256, 300])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_every_size_of_head_on_a_gpu(dtype, size):
    q, k, v = operands((3, 4, 200, size), (3, 2, 333, size), (3, 2, 333, size), dtype)
    mask, xp = (
        {"pattern": "band", "before": 150, "after": 0, "align": "end"},
        open_backend("cupy").xp,
    )
    found = on_host(attention(*map(xp.asarray, (q, k, v)), mask))
    assert_close(found, attention_reference(q, k, v, entries(mask, (200, 333))), v)


def test_float32_keeps_its_accuracy_over_a_long_row(attend):
    q, k, v = operands((1, 16), (4096, 16), (4096, 16))
    v = abs(v) + 1
    assert abs(attend(q, k, v) / attention_reference(q, k, v) - 1).max() < 1.5e-6


def test_scores_far_apart_and_a_bias_at_the_type_s_lowest(attend):
    q, k, v = operands((3, 40), (70, 40), (70, 7))
    best = (q @ k.T).argmax(axis=1)
    bias = np.zeros((3, 70), "f")
    assert_close(attend(q, k, v, scale=1e30, bias=bias), v[best].astype(float), v)
    bias[0, 1:] = bias[1] = np.finfo("f").min
    assert_close(attend(q, k, v, bias=bias)[:2], np.stack([v[0], v.mean(axis=0, dtype=float)]), v)


@pytest.mark.parametrize("by", ["mask", "bias"])
def test_what_no_row_keeps_may_be_nan(attend, by):
    q, k, v = operands((2, 70, 40), (2, 90, 40), (2, 90, 7))
    kept = np.random.default_rng(0).random((2, 70, 90)) < 0.5
    kept[:, :, 3::7] = kept[1, :, 50:] = kept[:, 5] = False
    expected = attention_reference(q, k, v, kept)
    k[~kept.any(axis=1)], v[~kept.any(axis=1)], q[:, 5] = np.inf, np.nan, np.nan
    bias = np.where(kept | (by == "mask"), 0, -np.inf)
    assert_close(attend(q, k, v, kept if by == "mask" else None, bias=bias), expected, v)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("which", range(3))
def test_a_kept_nan_or_inf_spoils_only_its_matrix(attend, which, bad):
    given = [abs(x) for x in operands(*[(3, 70, 16)] * 3)]
    expected = attention_reference(*given, np.tri(70, dtype=bool))
    given[which][1, 69, 2] = bad
    with pytest.raises(np.linalg.LinAlgError, match=r"index \[1\] has NaN or Inf in a kept entry"):
        attend(*given, CAUSAL)
    found = attend(*given, CAUSAL, errors="nan")
    assert np.isnan(found[1]).all()
    assert_close(found[::2], expected[::2], given[2][::2])


def test_the_kind_that_is_given_comes_back(kind):
    q, k, v = operands((3, 4, 20, 8), (1, 2, 30, 8), (3, 2, 30, 5), "float64")
    mask = {"pattern": "lengths", "array": np.array([[30], [0], [17]])}
    options = {"bias": normal((4, 20, 30)), "alibi": np.arange(4) / 8}
    found = attention(
        kind(q), kind(k), kind(v), mask, bias=kind(options["bias"]), alibi=options["alibi"]
    )
    assert type(found) is type(kind(q))
    assert_close(
        on_host(found), attention_reference(q, k, v, entries(mask, (20, 30)), **options), v
    )
    q[2, 3, 0] = np.nan
    with pytest.raises(np.linalg.LinAlgError, match=r"index \[2, 3\]"):
        on_host(attention(kind(q), kind(k), kind(v), mask))


def test_a_dask_array_stays_lazy_and_an_empty_batch_is_empty():
    def never(block):
        raise AssertionError("computed")

    a = dask.array.zeros((6, 5, 5), chunks=2).map_blocks(never, meta=np.empty((0, 0, 0)))
    assert attention(a, a[:2], a[:2]).shape == (6, 5, 5)
    assert attention(*np.ones((3, 0, 2, 4, 4))).shape == (0, 2, 4, 4)


def test_a_data_array_keeps_its_names():
    q = xr.DataArray(
        normal((2, 5, 4)), {"head": ["a", "b"], "token": range(5)}, ("head", "token", "d")
    )
    found = attention(q, q, q.rename(d="feature"))
    assert (found.dims, list(found["head"].values)) == (("head", "token", "feature"), ["a", "b"])
    with pytest.raises(ValueError, match="'token' differs between k and v"):
        attention(q, q, q.isel(token=slice(None, None, -1)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_against_pytorch(device, dtype):
    torch = pytest.importorskip("torch")
    given = [
        torch.tensor(x).to(device, getattr(torch, dtype)) for x in operands(*[(2, 100, 4, 64)] * 3)
    ]
    q, k, v = (x.transpose(1, 2) for x in given)
    found = attention(q, k, v, CAUSAL)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.double() for x in (q, k, v)), is_causal=True
    )
    assert (found.dtype, found.device) == (q.dtype, q.device)
    assert (found - expected).abs().max() <= BOUNDS[dtype] * v.abs().max()


def test_the_cpu_never_holds_all_the_weights():
    q, k, v = operands(*[(4096, 8)] * 3)
    tracemalloc.start()
    attention(q, k, v)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096**2 * 4 / 8


@pytest.mark.parametrize(
    ("k", "v", "options", "cause"),
    [
        ((2, 7, 9), (2, 7, 3), {}, r"\(4, 5, 8\), k has shape \(2, 7, 9\).*head sizes 8 of q and 9"),
        ((2, 7, 8), (2, 6, 3), {}, "7 keys but 6 values"),
        ((3, 7, 8), (3, 7, 3), {}, "4 heads cannot be shared among 3 groups"),
        ((2, 7, 8), (4, 7, 3), {}, "k has 2 groups of heads but v has 4"),
        ((2, 2, 7, 8), (3, 2, 7, 3), {}, "do not broadcast"),
        ((2, 0, 8), (2, 0, 3), {}, "empty"),
        ((2, 7, 8), (2, 7, 3), {"bias": np.ones((7, 5))}, r"\(7, 5\), which does not broadcast to \(4, 5, 7\)"),
        ((2, 7, 8), (2, 7, 3), {"bias": np.ones((5, 7), bool)}, "a Boolean array is a mask"),
        ((2, 7, 8), (2, 7, 3), {"alibi": [1, 2]}, "each of 4 heads"),
        ((2, 7, 8), (2, 7, 3), {"scale": np.nan}, "scale must be finite"),
        ((2, 7, 8), (2, 7, 3), {"errors": "ignore"}, "errors must be"),
    ],
)  # fmt: skip
def test_refusals(k, v, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        attention(np.ones((4, 5, 8)), np.ones(k), np.ones(v), **options)

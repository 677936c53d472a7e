"""Masked products, held against a dense product in double precision."""

import pickle
from contextlib import nullcontext

import dask.array
import emulated_cuda
import numpy as np
import pytest
from masks import entries, random_mask
from matrices import masked_reference, normal, on_host

from gpuflow.backends.choice import open_backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.linalg import Blocks, masked_matmul, to_dense, work_list
from gpuflow.linalg.masked import functions, product

BOUNDS = {"float16": 1e-3, "float32": 1e-6, "float64": 1e-14, "complex64": 1e-6}
WAYS = [
    ("numpy", product.PANELS),
    ("numpy", product.DENSE),
    ("emulated", product.KERNEL),
    *(
        pytest.param(("cupy", way), marks=pytest.mark.gpu)
        for way in (product.KERNEL, product.PANELS, product.DENSE)
    ),
    pytest.param(("pycuda", product.KERNEL), marks=pytest.mark.gpu(backend="pycuda")),
]


@pytest.fixture(params=WAYS, ids=lambda way: f"{way[0]}-{way[1].split()[-1]}")
def multiply(request, monkeypatch):
    """`masked_matmul` on NumPy arrays, run in one way, into a result that is NaN beforehand."""
    name, way = request.param
    if name == "emulated" and emulated_cuda.COMPILER is None:
        pytest.skip("emulating CUDA needs g++")
    backend = emulated_cuda.EmulatedBackend(90, 2**16) if name == "emulated" else open_backend(name)

    def run(operands, _, backend, original=product.run):
        operands.out[...] = np.nan
        is_possible = way != product.KERNEL or operands.out.dtype.kind == "f"
        return original(operands, way if is_possible else product.PANELS, backend)

    def call(*arguments, **options):
        found = masked_matmul(*arguments, **options)
        if isinstance(found, Blocks):
            return found._replace(blocks=on_host(found.blocks))
        return on_host(found)

    monkeypatch.setattr(product, "run", run)
    monkeypatch.setattr(functions, "backend_for", lambda _: nullcontext(backend))
    return call


def assert_close(found, expected, dtype):
    assert (found.shape, found.dtype) == (expected.shape, dtype)
    assert not found[expected == 0].any()
    assert abs(found - expected).max() <= BOUNDS[dtype] * abs(expected).max()


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_blocks_and_masks(multiply, seed):
    generator, dtype = np.random.default_rng(seed), list(BOUNDS)[seed % 4]
    sizes = [1, 5, 16, 23, 48, 70] if seed % 3 else [4, 16, 20, 32, 80]
    m, k, n = generator.choice(sizes, 3).tolist()
    transposed, softmax = seed % 8 > 3, seed % 5 < 2 and dtype != "complex64"
    a, b = (
        normal((2, 1, m, k), dtype, seed),
        normal((3, *((n, k) if transposed else (k, n))), dtype),
    )
    shapes = (m, n), a.shape[-2:], b.shape[-2:]
    chances = zip(shapes, (0.9, 0.5, 0.5), strict=True)
    masks = [
        random_mask(generator, x) if generator.random() < chance else None for x, chance in chances
    ]
    options = {"transpose_b": transposed, "scale": -0.125, "softmax": softmax}
    kept = list(map(entries, masks, shapes))
    expected = masked_reference(a, b, *kept, **options)
    options |= {"a_mask": masks[1], "b_mask": masks[2]}
    assert_close(multiply(a, b, masks[0], **options), expected, dtype)
    blocks = multiply(a, b, masks[0], **options, layout="blocks")
    side = blocks.blocks.shape[-1]
    padding = [(0, 0), (0, 0), (0, -m % side), (0, -n % side)]
    padded = blocks._replace(shape=(m + -m % side, n + -n % side))
    assert_close(to_dense_on_cpu(padded), np.pad(expected, padding), dtype)
    places = sorted({(i // side, j // side) for *_, i, j in np.argwhere(kept[0]).tolist()})
    assert list(zip(blocks.block_row, blocks.block_column, strict=True)) == places


def to_dense_on_cpu(blocks):
    side, places = blocks.blocks.shape[-1], zip(blocks.block_row, blocks.block_column, strict=True)
    dense = np.zeros((*blocks.blocks.shape[:-3], *blocks.shape), blocks.blocks.dtype)
    for slot, (i, j) in enumerate(places):
        dense[..., i * side :, j * side :][..., :side, :side] = blocks.blocks[..., slot, :, :]
    return dense


@pytest.mark.parametrize("block", [6, 16, 32])
@pytest.mark.parametrize("length", [64, 75])
def test_a_whole_attention_through_blocks(multiply, block, length):
    q, k, v = (normal((2, length, 16), "float32", seed) for seed in range(3))
    mask = {"pattern": "window", "width": 1, "block": block, "causal": True}
    row, column = np.ogrid[:length, :length]
    kept, options = (column <= row) & (row // block - column // block <= 1), {"scale": 0.25}
    weights = multiply(q, k, mask, transpose_b=True, softmax=True, layout="blocks", **options)
    expected = masked_reference(q, k, kept, transpose_b=True, softmax=True, **options) @ v
    assert_close(multiply(weights, v), expected, "float32")


def test_float32_keeps_its_accuracy_over_a_long_positive_sum(multiply):
    a, b = (abs(normal(shape, "float32")) + 1 for shape in [(16, 2048), (2048, 16)])
    assert abs(multiply(a, b) / masked_reference(a, b) - 1).max() < 8e-7


def test_float16_is_summed_in_float32(multiply):
    a, b = np.ones((16, 4096), "e"), np.ones((4096, 16), "e")
    assert (multiply(a, b) == 4096).all()
    assert (multiply(300 * a, b, softmax=True) == 1 / 16).all()
    with pytest.raises(np.linalg.LinAlgError, match="NaN or Inf"):
        multiply(300 * a, b)


def test_softmax_of_extreme_and_empty_rows(multiply):
    a, kept = np.float32([[3e38], [-3e38], [1]]), np.array([[1, 1, 0], [1, 0, 1], [0, 0, 0]], bool)
    found = multiply(a, np.float32([[1, -1, 1]]), kept, softmax=True)
    assert found.tolist() == [[1, 0, 0], [0.5, 0, 0.5], [0, 0, 0]]


@pytest.mark.parametrize("layout", ["dense", "blocks"])
def test_only_a_nan_that_reaches_a_kept_entry_counts(multiply, layout):
    generator = np.random.default_rng(0)
    a, b = normal((2, 20, 36), "float32"), normal((2, 36, 18), "float32")
    kept, of_a, of_b = (generator.random(x) < 0.2 for x in [(20, 18), (20, 36), (36, 18)])
    terms = of_a[:, :, None] & of_b & kept[:, None, :]
    expected = masked_reference(a, b, kept, of_a, of_b)
    a[:, ~terms.any(axis=2)], b[1, ~terms.any(axis=0)] = np.nan, np.inf
    options = {"a_mask": of_a, "b_mask": of_b, "layout": layout}
    found = multiply(a, b, kept, **options)
    assert_close(on_host(to_dense(found)) if layout == "blocks" else found, expected, "float32")
    b[1, *np.argwhere(terms.any(axis=0))[0]] = np.inf
    with pytest.raises(np.linalg.LinAlgError, match=r"index \[1\] has NaN or Inf in a kept entry"):
        multiply(a, b, kept, **options)


def test_without_the_check_a_nan_stays_in_the_result(multiply):
    a = np.ones((2, 4, 4), "f")
    a[1, 0, 0] = a[:, 0, 3] = np.nan
    found = multiply(a, a[0, 1:2].repeat(4, 0), a_mask={"causal": True}, check_finite=False)
    np.testing.assert_array_equal(found[..., 0], [[1, 2, 3, 4], [np.nan, 2, 3, 4]])


def test_masks_that_keep_nothing(multiply):
    a, nothing = np.full((2, 20, 20), np.nan), np.zeros((20, 20), bool)
    assert not multiply(a, a, nothing, softmax=True).any()
    assert not multiply(a, a, a_mask=nothing).any()
    assert (multiply(a, a, b_mask=nothing, softmax=True) == 1 / 20).all()
    empty = multiply(a, a, nothing, layout="blocks")
    assert empty.blocks.shape == (2, 0, 16, 16)
    assert not multiply(empty, a).any()


def test_a_padding_mask_broadcasts_over_rows():
    a, kept = normal((2, 3, 20, 20)), np.arange(20) < np.array([7, 19])[:, None, None, None]
    assert_close(masked_matmul(a, a, kept), masked_reference(a, a, kept), "float64")


def test_the_work_list_can_be_inspected_and_reused():
    q, mask = normal((2, 512, 64), "float32"), {"pattern": "fixed", "local": 4, "global": 1}
    work = work_list(q, q, mask, transpose_b=True)
    assert (work.block, work.blocks_kept, work.blocks_total) == (16, 352, 1024)
    assert work.work_saved == 1 - 352 / 1024
    assert work_list(q[:1], q, dict(mask), transpose_b=True)._work is work._work
    expected = masked_matmul(q, q, mask, transpose_b=True)
    assert (masked_matmul(q, q, pickle.loads(pickle.dumps(work))) == expected).all()
    with pytest.raises(ValueError, match="the work list is for"):
        masked_matmul(q[:, :500], q, work)
    with pytest.raises(ValueError, match="a work list decides"):
        masked_matmul(q, q, work, layout="blocks")


def test_all_three_masks_save_work():
    a, diagonal = np.ones((64, 64)), {"pattern": "window", "width": 0}
    assert work_list(a, a, diagonal, a_mask=diagonal, b_mask=diagonal).work_saved == 1 - 4 / 64
    assert work_list(a, a, b_mask={"causal": True}).work_saved == 1 - 10 / 16


def test_a_mask_that_was_changed_in_place_is_split_again():
    a, kept = np.ones((4, 4)), np.eye(4, dtype=bool)
    assert masked_matmul(a, a, kept).sum() == 16
    kept[0, 1] = True
    assert masked_matmul(a, a, kept).sum() == 20


def test_a_nearly_full_mask_takes_the_dense_product():
    a = np.ones((256, 256))
    works = (work_list(a, a, {"pattern": "window", "width": width})._work for width in (1, 14))
    assert [product.method(x, a.dtype, CPU) for x in works] == [product.PANELS, product.DENSE]


@pytest.mark.parametrize("layout", ["dense", "blocks"])
def test_the_kind_that_is_given_comes_back(kind, layout):
    a, b = normal((5, 1, 20, 6), "float32"), np.arange(3 * 6 * 40).reshape(3, 6, 40)
    kept = normal((3, 20, 40)) > 1
    found = masked_matmul(kind(a), kind(b), kind(kept), layout=layout)
    again = masked_matmul(found, kind(np.eye(40)))
    found = to_dense(found) if layout == "blocks" else found
    assert type(found) is type(again) is type(kind(a))
    for result in (found, again):
        assert_close(on_host(result), masked_reference(a, b, kept), "float64")
    assert on_host(masked_matmul(kind(a[0, 0]), b[0])).shape == (20, 40)
    a[3, 0] = np.nan
    with pytest.raises(np.linalg.LinAlgError, match=r"index \[3, \d\] has NaN"):
        on_host(masked_matmul(kind(a), kind(b), kept))


def test_a_dask_array_stays_lazy():
    def never(block):
        raise AssertionError("computed")

    a = dask.array.zeros((6, 5, 5), chunks=2).map_blocks(never, meta=np.empty((0, 0, 0)))
    assert to_dense(masked_matmul(a, a, layout="blocks")).shape == (6, 5, 5)


def test_an_empty_batch():
    assert masked_matmul(np.ones((0, 3, 4)), np.ones((4, 5))).shape == (0, 3, 5)


@pytest.mark.gpu
def test_a_long_batch_of_views_that_are_not_aligned():
    xp, a = open_backend("cupy").xp, normal(70_000 * 16 + 1, "float32")
    given, a = (x[1:].reshape(-1, 4, 4) for x in (xp.asarray(a), a))
    assert_close(on_host(masked_matmul(given, given)), masked_reference(a, a), "float32")


@pytest.mark.parametrize(
    ("b", "options", "cause"),
    [
        ((2, 5, 4), {}, r"\(2, 3, 4\) and b has shape \(2, 5, 4\).*with transpose_b they would"),
        ((3, 4, 5), {}, "leading dimensions do not broadcast"),
        ((4, 0), {}, "one is empty"),
        (
            (4, 5),
            {"mask": np.ones((5, 3), bool)},
            r"mask: it has shape \(5, 3\), but the matrix is 3 x 5",
        ),
        ((4, 5), {"mask": np.ones((7, 3, 5), bool)}, r"\(7,\) of the masks and \(2,\) of a and b"),
        ((4, 5), {"a_mask": np.zeros((3, 4))}, "a_mask: it must be Boolean"),
        ((4, 5), {"mask": {"pattern": "window", "widht": 1}}, "did you mean 'width'"),
        ((4, 5), {"mask": {"pattern": "fixed", "global": 5}}, "global must be at most local"),
        ((4, 5), {"mask": {"pattern": ["fixed"]}}, "pattern must be one of"),
        ((4, 5), {"mask": {"block": 0}}, "block must be a whole number of at least 1"),
        ((4, 5), {"layout": "sparse"}, "layout must be"),
        ((4, 5), {"scale": np.inf}, "scale must be finite"),
    ],
)
def test_refusals(b, options, cause):
    with pytest.raises(ValueError, match=cause):
        masked_matmul(np.ones((2, 3, 4)), np.ones(b), **options)


@pytest.mark.parametrize("rows", [[0, 0], [0, 2], [0]])
def test_blocks_that_do_not_fit_are_refused(rows):
    with pytest.raises(ValueError, match="block_row"):
        masked_matmul(Blocks(np.ones((2, 4, 4)), rows, [0, 0], (8, 8)), np.ones((8, 1)))

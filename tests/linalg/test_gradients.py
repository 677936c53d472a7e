"""The gradients of attention and of a masked product on arrays, against their definitions."""

import emulated_cuda
import ml_dtypes
import numpy as np
import pytest
from masks import entries, random_mask
from matrices import normal, on_host

from gpuflow import linalg
from gpuflow.backends.choice import open_backend
from gpuflow.linalg.attending import solving
from gpuflow.linalg.attending.problem import (
    AttentionOperands,
    Gradients,
    remembered_problem,
    summed_in,
)
from gpuflow.linalg.masked import gradients
from gpuflow.linalg.masks.frozen import frozen

ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 16 * 2**-24, "float64": 32 * 2**-53}


@pytest.fixture(params=["numpy", "emulated", pytest.param("cupy", marks=pytest.mark.gpu)])
def device(request):
    if request.param != "emulated":
        return open_backend(request.param)
    if emulated_cuda.COMPILER is None:
        pytest.skip("emulating CUDA needs g++")
    return emulated_cuda.EmulatedBackend(90, 2**17)


def by_definition(q, k, v, g, kept, bias, slopes):
    """For stacks (2, 2, ...), with a gradient for each result."""
    (m, size), n = q.shape[-2:], k.shape[-2]
    distances = abs(np.arange(n) - np.arange(n - m, n)[:, None])
    scores = q @ k.mT / size**0.5 + bias - np.reshape(slopes, (-1, 1, 1)) * distances
    scores = np.where(kept, scores, -np.inf)
    p = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=-1e300))
    p /= np.maximum(p.sum(axis=-1, keepdims=True), 1)
    ds = p * (g @ v.mT - (g * (p @ v)).sum(axis=-1, keepdims=True))
    of_slopes = -(ds * distances).sum(axis=(0, 2, 3))
    return (
        p @ v,
        ds @ k / size**0.5,
        ds.mT @ q / size**0.5,
        p.mT @ g,
        ds.sum(axis=(0, 1)),
        of_slopes,
    )


def computed(stacks, mask, bias, slopes, backend):
    xp, dtype = backend.xp, stacks[0].dtype
    problem = remembered_problem(*(x.shape for x in stacks[:3]), frozen("mask", mask))
    bits = np.uint16 if dtype == ml_dtypes.bfloat16 else dtype
    q, k, v, g = (xp.asarray(x.view(bits).reshape(-1, *x.shape[2:])) for x in stacks)
    wide = summed_in(q.dtype)
    extras = (None, None) if bias is None else (xp.asarray(bias[None], wide), xp.asarray(slopes))
    operands = AttentionOperands(problem, q, k, v, *extras, q.shape[2] ** -0.5, problem.picks(()))
    out, *own = (
        xp.asarray(np.full((4, *x.shape[1:]), np.nan, dtype).view(bits)) for x in (g, q, k, v)
    )
    found = Gradients(*own, *(x if x is None else xp.zeros_like(x) for x in extras))
    statistics = xp.full((4, 2, problem.padded_rows), np.nan, wide)
    solving.fill_for_training(operands, out, statistics, backend)
    assert not xp.isnan(statistics).any()
    solving.fill_gradients(operands, out, statistics, g, found, backend)
    arrays = [on_host(x).view(dtype).reshape(2, 2, *x.shape[1:]) for x in (out, *own)]
    return [x.astype(float) for x in arrays + [on_host(x) for x in found[3:] if x is not None]]


# Each line is three compilations, so several seeds share it.
@pytest.mark.parametrize(
    ("name", "key_size", "value_size", "has_extras"),
    [
        ("float32", 20, 7, True),
        ("float16", 64, 64, False),
        *(
            pytest.param(*x, marks=pytest.mark.gpu)
            for x in [
                ("bfloat16", 128, 128, False),
                ("float16", 128, 128, False),
                ("bfloat16", 24, 40, True),
                ("float32", 128, 128, False),
                ("float64", 18, 18, True),
                ("float64", 256, 256, False),
            ]
        ),
    ],
)
def test_attention_on_random_shapes_and_masks(device, name, key_size, value_size, has_extras):
    dtype = ml_dtypes.bfloat16 if name == "bfloat16" else name
    is_emulated = isinstance(device, emulated_cuda.EmulatedBackend)
    for seed in range(key_size, key_size + (3 if is_emulated else 10)):
        generator = np.random.default_rng(seed)
        m, n = generator.choice([7, 64, 70, 130] + [1, 450] * (not is_emulated), 2).tolist()
        shapes = (
            (2, 2, m, key_size),
            (2, 1, n, key_size),
            (2, 1, n, value_size),
            (2, 2, m, value_size),
        )
        stacks = [normal(x, "float64", seed + k).astype(dtype) for k, x in enumerate(shapes)]
        mask = random_mask(generator, (m, n), ((), (2,), (2, 1))) if seed % 5 else None
        kept, bias, slopes = np.broadcast_to(entries(mask, (m, n)), (2, 2, m, n)), None, [0.0, 0.0]
        if has_extras:
            bias, slopes = normal((m, n), "float32", seed).astype(float), [0.25, 0.0625]
            bias[(bias < -1) | (np.arange(n) == 3)] = -np.inf
            kept = kept & (bias > -np.inf)
        exact = (x.astype(float) for x in stacks)
        expected = by_definition(*exact, kept, 0 if bias is None else bias, slopes)
        # What is kept nowhere may be NaN.
        unused = [~kept.any(axis=3), ~kept.any(axis=(1, 2))[:, None]]
        for stack, is_unused in zip(stacks, unused + unused[::-1], strict=True):
            stack[is_unused] = np.nan
        found = computed(stacks, mask, bias, slopes, device)
        scales = [max(4, abs(x).max()) for x in expected[:5]] + [4 * max(m, n) ** 1.5]
        for own, wanted, scale in zip(found, expected, scales, strict=False):
            assert abs(own - wanted).max() <= 4 * ROUNDING[name] * scale


@pytest.mark.parametrize("seed", range(20))
def test_transposed_tiles(seed):
    generator = np.random.default_rng(seed)
    m, n = generator.integers(1, 150, 2).tolist()
    mask = random_mask(generator, (m, n))
    tiles = remembered_problem((m, 1), (n, 1), (n, 1), frozen("mask", mask)).tiles.transposed()
    found = tiles.at(*np.ogrid[: tiles.variants, :n, :m])
    np.testing.assert_array_equal(found, entries(mask, (m, n)).mT.reshape(-1, n, m))


@pytest.mark.parametrize("seed", range(16))
def test_a_masked_product(seed, backend):
    generator, xp = np.random.default_rng(seed), open_backend(backend).xp
    (m, k, n), (transpose_b, in_blocks, of_blocks) = (
        generator.integers(1, 90, 3).tolist(),
        (seed & 1, seed & 2, seed & 4),
    )
    shapes = (m, n), (m, k), (n, k) if transpose_b else (k, n)
    masks = [
        random_mask(generator, x, ((), (3,))) if generator.random() < 0.6 else None for x in shapes
    ]
    g, a, b = (normal((3, *x), "float64", seed + i) for i, x in enumerate(shapes))
    kept = [entries(mask, x) for mask, x in zip(masks, shapes, strict=True)]
    if of_blocks:
        window = {"pattern": "window", "width": 1}
        held = linalg.masked_matmul(a, np.eye(k), window, layout="blocks")
        held = held._replace(
            blocks=held.blocks[:, ::-1],
            block_row=held.block_row[::-1],
            block_column=held.block_column[::-1],
        )
        kept[1] = kept[1] & entries(window, (m, k))
    options = {"a_mask": masks[1], "b_mask": masks[2], "transpose_b": bool(transpose_b)}
    options["layout"] = "blocks" if in_blocks else "dense"
    work = linalg.work_list(held if of_blocks else a, b, masks[0], **options)._work
    given = xp.asarray(work.result.compressed(g, np) if in_blocks else g)
    of_a = on_host(gradients.of_a(work, given, xp.asarray(b), 0.5))
    of_b = on_host(gradients.of_b(work, given, xp.asarray(held.blocks if of_blocks else a), 0.5))
    g, a, b = (x * y for x, y in zip((g / 2, a, b), kept, strict=True))
    of_a = linalg.to_dense(held._replace(blocks=of_a)) if of_blocks else of_a
    np.testing.assert_allclose(of_a, kept[1] * (g @ (b if transpose_b else b.mT)), atol=1e-12)
    np.testing.assert_allclose(of_b, kept[2] * (g.mT @ a if transpose_b else a.mT @ g), atol=1e-12)

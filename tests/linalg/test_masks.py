"""Masks of every kind, against the entries that their definitions give."""

import tracemalloc

import numpy as np
import pytest
from masks import entries, random_mask

from gpuflow.linalg import attention, masked_matmul, work_list
from gpuflow.linalg.attending.spans import spans_of
from gpuflow.linalg.masked import patches
from gpuflow.linalg.masks.frozen import frozen, thawed
from gpuflow.linalg.masks.tiles import tiled


def tiles_of(mask, shape):
    return tiled(thawed("mask", frozen("mask", mask), shape).members, shape)


@pytest.mark.parametrize("seeds", np.arange(400).reshape(8, -1), ids=lambda seeds: str(seeds[0]))
def test_tiles_blocks_and_spans_hold_just_the_kept_entries(seeds):
    for generator in map(np.random.default_rng, seeds):
        shape = tuple(generator.choice([1, 15, 16, 33, 64, 150, 200], 2).tolist())
        mask, side = random_mask(generator, shape), int(generator.choice([5, 16, 32]))
        tiles = tiles_of(mask, shape)
        kept = np.broadcast_to(entries(mask, shape), tiles.leading + shape).reshape(-1, *shape)
        padded = np.pad(kept, [(0, 0), (0, -shape[0] % 16), (0, -shape[1] % 16)])
        assert (np.array([tiles.entries(x) for x in tiles.table()]) == padded).all(), mask
        blocks = np.unique(np.argwhere(kept)[:, 1:] // side @ [-(-shape[1] // side) + 1, 1])
        assert tiles.kept_blocks(side).positions().tolist() == blocks.tolist()
        assert (table_of_spans(tiles, int(generator.choice([1, 2, 4]))) == tiles.table()).all()


def table_of_spans(tiles, side):
    (spans, firsts, members), (down, across) = spans_of(tiles, side), tiles.counts
    table = np.zeros((len(firsts) - 1, 4, across), int)
    for line, own in enumerate(np.split(spans[:-1], firsts[1:-1])):
        for span in own:
            for repetition in range(span["repetitions"]):
                for place in np.flatnonzero(span["used"]):
                    column = span["column"][place] + side * repetition
                    table[line, :, column] += span["pattern"][:, place]
    rows = members.argsort(axis=1)[:, :down, None]
    return np.take_along_axis(table.reshape(tiles.variants, -1, across), rows, axis=1)


def test_a_row_that_keeps_everything_does_not_burden_its_neighbours():
    keys = tiles_of({"pattern": "fixed", "block": 16, "local": 4}, (512, 512)).transposed()
    # Two groups take all 32 columns of tiles, and six take two windows of 4 each.
    assert spans_of(keys, 4).patches.tolist() == [8] * 2 + [2] * 6


@pytest.mark.parametrize(
    ("keys", "rows"),
    [
        ({"pattern": "fixed", "local": 2}, ["11010", "11010", "01110", "01110", "01011"]),
        ({"pattern": "window"}, ["11000", "11100", "01110", "00111", "00011"]),
        ({"pattern": "bigbird", "width": 0, "random": 0}, ["11111", "11000", "10100", "10010", "10001"]),
        ({}, ["11111"] * 5),
    ],
)  # fmt: skip
def test_the_patterns_defaults(keys, rows):
    assert ["".join(map(str, x)) for x in tiles_of(keys, (80, 80)).table()[0]] == rows


LONG = 2**17
DOCUMENTS = {"pattern": "segments", "array": np.arange(LONG) // 300}


def peak_megabytes(plan):
    tracemalloc.start()
    try:
        plan()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "mask",
    [
        {"pattern": "band", "before": 255, "after": 0},
        [
            {"pattern": "window", "width": 4, "block": 32},
            {"pattern": "window", "width": 99, "block": 1},
        ],
        [DOCUMENTS, {"causal": True}, {"pattern": "lengths", "array": np.array(LONG - 7)}],
    ],
)
def test_a_long_sequence_is_planned_without_a_table_of_its_tiles(mask):
    """That table would take 64 MiB at a byte for each tile."""
    a = np.broadcast_to(np.float32(0), (LONG, 16))

    def plan():
        work = work_list(a, a, mask, transpose_b=True, layout="blocks")._work
        assert len(patches._product_tables(work, np)["patches"])

    assert peak_megabytes(plan) < 60


def test_a_causal_mask_costs_only_its_outline():
    def plan():
        assert len(spans_of(tiles_of({"causal": True}, (LONG, LONG)), 4)[0]) < 3 * LONG / 64

    assert peak_megabytes(plan) < 20


def test_nested_lists_are_one_mask_and_an_empty_list_is_none():
    a = np.ones((2, 2))
    assert masked_matmul(a, a, [[True, False], [False, True]]).tolist() == [[2, 0], [0, 2]]
    assert masked_matmul(a, a, [np.tri(2, dtype=bool), np.tri(2, dtype=bool).T]).sum() == 4
    assert masked_matmul(a, a, []).sum() == 8


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ({"pattern": "band", "before": -3, "after": 2}, "keeps nothing"),
        ({"pattern": "band", "before": 1.5}, "before must be a whole number"),
        ({"pattern": "band", "width": 3}, "has no 'width'"),
        ({"pattern": "band", "align": "right"}, "align must be start or end"),
        ({"pattern": "lengths"}, "needs path"),
        ({"pattern": "lengths", "array": [-1]}, "cannot be negative"),
        ({"pattern": "lengths", "array": [1.5]}, "must be whole numbers"),
        ({"pattern": "lengths", "array": [1, 2, 3]}, r"\(3,\) do not broadcast with \(3, 2\)"),
        ({"pattern": "segments", "array": [0, 1]}, r"shape \(2,\), but the matrix is 4 x 4"),
        ([{"causal": True}, "mask.npy"], "must be Boolean"),
    ],
)
def test_refusals(mask, cause):
    with pytest.raises(ValueError, match=cause):
        attention(*np.ones((3, 3, 2, 4, 4)), mask)

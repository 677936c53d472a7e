"""Random masks, and the entries that they keep, worked out the slow and plain way."""

from functools import reduce

import numpy as np


def entries(mask, shape):
    if mask is None or isinstance(mask, list):
        return reduce(np.logical_and, [entries(x, shape) for x in mask or []], np.ones(shape, bool))
    (row, column), block = np.ogrid[: shape[0], : shape[1]], mask.get("block", 16)
    position = row + (shape[1] - shape[0] if mask.get("align") == "end" else 0)
    down, across, array = row // block, column // block, mask.get("array")
    match mask.get("pattern"):
        case "band":
            offset = column - position
            kept = (-mask.get("before", 10**9) <= offset) & (offset <= mask.get("after", 10**9))
        case "lengths":
            kept = column < array[..., None, None]
        case "segments":
            kept = array[..., position] == array[..., None, :]
        case "window":
            kept = abs(down - across) <= mask["width"]
        case "fixed":
            local = mask["local"]
            kept = (down // local == across // local) | (across % local >= local - mask["global"])
        case "bigbird":
            blocks = np.ogrid[: down.max() + 1, : across.max() + 1]
            cells = (abs(blocks[0] - blocks[1]) <= mask["width"]) | (
                np.minimum(*blocks) < mask["global"]
            )
            for number, line in enumerate(cells):
                draws = np.random.default_rng([mask["seed"], number]).random(len(line))
                free = np.flatnonzero(~line)
                line[free[draws[free].argsort()[: mask["random"]]]] = True
            kept = cells[down, across]
        case _ if mask.get("per") == "block":
            kept = array[..., down, across]
        case _:
            kept = array
    return kept & ((column <= row) | (not mask.get("causal")))


def random_member(generator, shape, leadings):
    def one_of(*choices):
        return choices[generator.integers(len(choices))]

    def few(most):
        return int(generator.integers(most + 1))

    block, leading, align = (
        one_of(1, 3, 8, 16, 16, 24, 32),
        one_of(*leadings),
        one_of("start", "end"),
    )
    cells = one_of(shape, (1, shape[1]), (shape[0], 1))
    blocks, density = [-(-size // block) for size in shape], one_of(0.01, 0.5, 0.9, 0.999)
    numbers = generator.integers(0, 4, (*leading, shape[1]))
    members = [
        {"array": generator.random((*leading, *cells)) < density},
        {"array": generator.random((*leading, *blocks)) < density, "per": "block", "block": block},
        {"pattern": "window", "width": few(2), "block": block},
        {"pattern": "fixed", "local": 2 + few(2), "global": few(2), "block": block},
        {"pattern": "bigbird", "width": few(1), "global": few(1), "random": few(2), "seed": few(9), "block": block},
        {"pattern": "band", "before": 5 + few(70), "after": few(30) - 5, "align": align},
        {"pattern": "band", one_of("before", "after"): few(3), "align": align},
        {"pattern": "lengths", "array": generator.integers(0, shape[1] + 9, leading)},
    ]  # fmt: skip
    if shape[0] <= shape[1]:
        for array in (numbers, np.sort(numbers), np.sort(numbers) % 2):
            members.append({"pattern": "segments", "array": array, "align": align})
    return one_of(*members) | ({"causal": True} if generator.random() < 0.2 else {})


def random_mask(generator, shape, leadings=((), (), (3,), (2, 1))):
    members = [
        random_member(generator, shape, leadings) for _ in range(generator.choice([1, 1, 2, 3]))
    ]
    return members if len(members) > 1 else members[0]

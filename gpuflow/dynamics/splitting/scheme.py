"""The sixth-order splitting S10 of Blanes and Moan, J. Comput. Appl. Math. 142, 313 (2002).

For more than two parts it is written as a composition. A step has ten stages. Each freezes the time
at its node, applies the parts in order with one weight, and then in reverse order with another.
"""

from collections import defaultdict
from functools import cache
from itertools import accumulate, zip_longest
from typing import NamedTuple

import numpy as np

ORDER = 6
STAGES = 10

_a = [
    0.0502627644003922,
    0.413514300428344,
    0.0450798897943977,
    -0.188054853819569,
    0.541960678450780,
]
_b = [0.148816447901042, -0.132385865767784, 0.067307604692185, 0.432666402578175]
_A = [*_a, 1 - 2 * sum(_a), *reversed(_a)]
_B = [*_b, 0.5 - sum(_b), 0.5 - sum(_b), *reversed(_b)]

NODES = list(accumulate(_A[:STAGES]))  # as fractions of a step; all lie inside it
OUTWARD = [node - sum(_B[:stage]) for stage, node in enumerate(NODES)]
INWARD = [b - outward for b, outward in zip(_B, OUTWARD, strict=True)]


class Flows(NamedTuple):
    """One step. A flow is the exponential of one part, at a weighted sum of stages."""

    parts: tuple[int, ...]  # of each flow, in time order. Neighbouring flows are of neighbours
    stages: tuple[np.ndarray, ...]  # for each part: (terms of the sum, its flows)
    weights: tuple[np.ndarray, ...]  # the same; 0 where a flow has fewer terms


@cache
def flows(part_count: int) -> Flows:
    parts: list[int] = []
    sums: list[list[dict[int, float]]] = [[] for _ in range(part_count)]
    for stage in range(STAGES):
        for order, weight in ((range(part_count), OUTWARD), (range(part_count)[::-1], INWARD)):
            for part in order:
                if parts[-1:] != [part]:
                    parts.append(part)
                    sums[part].append(defaultdict(float))
                sums[part][-1][stage] += weight[stage]
    stages = (np.array(list(zip_longest(*own, fillvalue=0))) for own in sums)
    weights = (np.array(list(zip_longest(*map(dict.values, own), fillvalue=0))) for own in sums)
    return Flows(tuple(parts), tuple(stages), tuple(weights))

"""The coefficients of the symmetric splitting methods, which serve any number of parts.

A step has stages. Each freezes the time at its node, applies the parts in order with one weight,
and then in reverse order with another.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import accumulate, zip_longest
from typing import NamedTuple

import numpy as np


class Scheme(NamedTuple):
    name: str
    order: int
    outward: tuple[float, ...]  # each stage's first weight; its second is their mirror image

    @property
    def stages(self) -> int:
        return len(self.outward)

    @property
    def inward(self) -> tuple[float, ...]:
        return self.outward[::-1]

    @property
    def nodes(self) -> tuple[float, ...]:
        """As fractions of a step. All lie inside it."""
        return tuple(accumulate(map(sum, zip(self.outward, (0, *self.inward), strict=False))))


def _outward_weights(a: Sequence[float], b: Sequence[float]) -> tuple[float, ...]:
    """From the weights of the first part and of the second, as they are published for two."""
    return tuple(sum(a[: stage + 1]) - sum(b[:stage]) for stage in range(len(b)))


def _mirrored(first: Sequence[float], middles: int) -> list[float]:
    """The palindrome with a sum of 1 that starts so, and has one or two more in its middle."""
    return [*first, *[(1 - 2 * sum(first)) / middles] * middles, *reversed(first)]


# S10 of Blanes and Moan, J. Comput. Appl. Math. 142, 313 (2002).
_A = [
    0.0502627644003922,
    0.413514300428344,
    0.0450798897943977,
    -0.188054853819569,
    0.541960678450780,
]
_B = [0.148816447901042, -0.132385865767784, 0.067307604692185, 0.432666402578175]
SIXTH_ORDER = Scheme("sixth-order", 6, _outward_weights(_mirrored(_A, 1), _mirrored(_B, 2)))

# The 35 Strang steps of Sofroniou and Spaletta, Optim. Methods Softw. 20, 597 (2005).
_GAMMA = [
    0.07879572252168641926,
    0.31309610341510852776,
    0.02791838323507806611,
    -0.22959284159390709415,
    0.13096206107716486317,
    -0.26973340565451071434,
    0.07497334315589143567,
    0.11199342399981020489,
    0.36613344954622675119,
    -0.39910563013603589788,
    0.10308739852747107732,
    0.41143087395589023782,
    -0.00486636058313526176,
    -0.39203335370863990645,
    0.05194250296244964704,
    0.05066509075992449634,
    0.04967437063972987905,
]
TENTH_ORDER = Scheme("tenth-order", 10, tuple(x / 2 for x in _mirrored(_GAMMA, 1)))


class Flows(NamedTuple):
    """One step. A flow is the exponential of one part, at a weighted sum of stages."""

    parts: tuple[int, ...]  # of each flow, in time order. Neighbouring flows are of neighbours
    stages: tuple[np.ndarray, ...]  # for each part: (terms of the sum, its flows)
    weights: tuple[np.ndarray, ...]  # the same; 0 where a flow has fewer terms


@cache
def flows(scheme: Scheme, part_count: int) -> Flows:
    parts: list[int] = []
    sums: list[list[dict[int, float]]] = [[] for _ in range(part_count)]
    passes = (range(part_count), scheme.outward), (range(part_count)[::-1], scheme.inward)
    for stage in range(scheme.stages):
        for order, weight in passes:
            for part in order:
                if parts[-1:] != [part]:
                    parts.append(part)
                    sums[part].append(defaultdict(float))
                sums[part][-1][stage] += weight[stage]
    stages = (np.array(list(zip_longest(*own, fillvalue=0))) for own in sums)
    weights = (np.array(list(zip_longest(*map(dict.values, own), fillvalue=0))) for own in sums)
    return Flows(tuple(parts), tuple(stages), tuple(weights))

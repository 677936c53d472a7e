"""The sixth-order splitting S10 of Blanes and Moan, J. Comput. Appl. Math. 142, 313 (2002).

For more than two parts it is written as a composition. A step has ten stages. Each freezes the time
at its node, applies the parts in order with one weight, and then in reverse order with another.
"""

from itertools import accumulate
from typing import NamedTuple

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


class Flow(NamedTuple):
    """The exponential of one part, at a weighted sum of stages."""

    part: int
    weights: tuple[tuple[int, float], ...]


def flows(parts: int) -> list[Flow]:
    """One step, in time order. Neighbouring flows are of neighbouring parts."""
    merged: list[Flow] = []
    for stage in range(STAGES):
        for order, weight in ((range(parts), OUTWARD), (reversed(range(parts)), INWARD)):
            for part in order:
                earlier = dict(merged.pop().weights) if merged and merged[-1].part == part else {}
                earlier[stage] = earlier.get(stage, 0.0) + weight[stage]
                merged.append(Flow(part, tuple(earlier.items())))
    return merged

"""When some functions of time repeat, and whether they are even, as far as their form tells."""

import math

from gpuflow.backends.base import EPSILON, Array
from gpuflow.expr import real
from gpuflow.expr.drives import Drives
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, TIME, ZERO, Real

ROUNDING = 8 * EPSILON  # of a frequency times a period, such as omega times 2π/omega
_PERIODS = {"sin": math.tau, "cos": math.tau, "tan": math.pi, "waveform": 1.0}
_EVEN, _ODD = {"cos", "cosh", "abs"}, {"sin", "tan", "sinh", "tanh", "arcsin", "arctan", "erf"}


class Tones:
    """Each node of the drives is a slope times t, plus a function of some tones.

    A periodic function turns the slope of its argument into a tone. Where any other function meets
    a slope, as in exp(-t²) or t cos t, nothing is known to repeat unless that slope is 0.
    """

    def __init__(self, drives: Drives, period: Real) -> None:
        slopes: dict[Real, Real] = {TIME: ONE}
        turns, trends = [], []
        for node in drives.steps:
            timed, slope = [slopes[arg] for arg in node.args if arg.timed], ZERO
            if node.op == "add":
                slope = real.add(*timed)
            elif node.op == "multiply" and len(timed) == 1:
                slope = real.multiply(*(slopes.get(arg, arg) for arg in node.args))
            elif node.op == "if_real":
                slope, imaginary = (slopes.get(arg, ZERO) for arg in node.args)
                trends.append(imaginary)
            elif node.op in _PERIODS:
                turns.append(real.multiply(timed[0], period, real.constant(1 / _PERIODS[node.op])))
            else:
                trends += timed
            slopes[node] = slope
        trends += [slopes[function] for function in drives.functions]
        self.turns = [x for x in dict.fromkeys(turns) if x != ZERO]  # of each tone, in a period
        self.trends = [x for x in dict.fromkeys(trends) if x != ZERO]

    def repeat(self, points: Points, periods: int = 1, within: float = ROUNDING) -> Array:
        """Where (points,) every tone makes whole turns in so many periods, and there is no trend.

        `within` is relative to the turns. A point at which they are NaN passes.
        """
        xp = points.backend.xp
        differs = xp.zeros(len(points), bool)
        for node in self.turns:
            turns = periods * points.value(node)
            differs |= abs(turns - xp.rint(turns)) > within * abs(turns)
        for node in self.trends:
            differs |= abs(points.value(node)) > 0
        return ~differs


def parities(drives: Drives) -> list[int] | None:
    """For each function, the sign s in f(-t) = s f(t). None unless all of them have one."""
    signs = {TIME: -1}
    for node in drives.steps:
        own = [signs.get(arg, 1) for arg in node.args]
        if set(own) == {1}:
            signs[node] = 1
        elif node.op in ("multiply", "divide"):
            signs[node] = math.prod(own)
        elif set(own) != {-1}:
            signs[node] = 0
        elif node.op == "raise":
            signs[node] = {0: 1, 1: -1}.get(node.data % 2, 0)
        else:
            signs[node] = 1 if node.op in _EVEN else -1 if node.op in (*_ODD, "add") else 0
    found = [signs[function] for function in drives.functions]
    return found if all(found) else None

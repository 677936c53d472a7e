"""Whether an interval of time may hold a kink of a drive, or a feature much narrower than itself.

Every test is of a pure number or a ratio, so none depends on the units of time or energy.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpuflow.backends.base import EPSILON, Array, ArrayModule
from gpuflow.backends.stacks import sum_of
from gpuflow.expr.drives import Drives
from gpuflow.expr.intervals import Interval, crosses_branch_cut, enclose, magnitude
from gpuflow.expr.real import Real

_SAMPLES = 5
_SMOOTH_OVER = 16  # times an interval's width, for samples to speak for it
_ROUNDING = 8 * EPSILON


class Roughness(NamedTuple):
    rough: Array
    kinked: Array


def suspects(drives: Drives, inputs: Array, time: Interval, xp: ArrayModule) -> Roughness:
    """Test one interval of time (count,) for each column of inputs, by interval arithmetic."""
    bounds, kinked = drives.bounds(inputs, time, xp), xp.zeros(len(time[0]), bool)
    for node in drives.steps:
        kinked |= _is_kinked(drives, node, [bounds[arg] for arg in node.args], xp)
    return Roughness(_any(_roughness(drives, bounds, xp), kinked, xp), kinked)


def sampled_suspects(drives: Drives, inputs: Array, time: Interval, xp: ArrayModule) -> Roughness:
    """Test as `suspects` does, with sums and differences of smooth functions bounded by samples.

    Intervals cannot see that cos t - b cos t vanishes at b = 1, and suspect a kink everywhere.
    """
    width = time[1] - time[0]
    margin = (_SMOOTH_OVER - 1) / 2 * width
    around = drives.bounds(inputs, (time[0] - margin, time[1] + margin), xp)
    rough_around = _roughness(drives, around, xp)
    times = time[0] + xp.linspace(0, 1, _SAMPLES)[:, None] * width
    samples = drives.node_values(inputs, times, xp)
    # A time is rounded to its own size, which moves a function by so many times its change here.
    time_rounding = _ROUNDING * abs(time[1]) / width
    is_irregular: dict[Real, Array] = defaultdict(lambda: xp.zeros(len(width), bool))
    kinked = xp.zeros(len(width), bool)

    def tightened(bound: Interval, terms: list[Array], is_unsure: Array) -> Interval:
        low, high = _sampled_sum([x + 0 * times for x in terms], time_rounding, xp)
        is_unsure = is_unsure | ~xp.isfinite(high - low)
        return xp.where(is_unsure, bound[0], low), xp.where(is_unsure, bound[1], high)

    def bounded(node: Real, args: list[Interval]) -> Interval:
        bound, terms = enclose(node.op, node.data, args, xp), [samples[x] for x in node.args]
        for arg in node.args:
            is_irregular[node] |= is_irregular[arg]
        has_kink = _is_kinked(drives, node, args, xp)
        if node.op == "add":
            bound = tightened(bound, terms, is_irregular[node])
        elif node.op in ("minimum", "maximum"):
            difference = _difference(*args), [terms[0], -terms[1]]
            has_kink = _may_change_sign(tightened(*difference, is_irregular[node]))
        kinked[...] |= has_kink
        is_irregular[node] |= has_kink | rough_around[node]
        return bound

    bounds = drives.run(inputs, time, bounded)
    return Roughness(_any(_roughness(drives, bounds, xp), kinked, xp), kinked)


def _sampled_sum(terms: Sequence[Array], time_rounding: Array, xp: ArrayModule) -> Interval:
    """Bounds from evenly spaced samples of smooth terms; 0 if only their rounding is left."""
    total = sum_of(terms)
    noise = sum(_ROUNDING * abs(x).max(axis=0) + time_rounding * xp.ptp(x, axis=0) for x in terms)
    bend = abs(xp.diff(total, 2, axis=0)).max(axis=0)
    is_left = ~(abs(total).max(axis=0) <= noise)
    return is_left * (total.min(axis=0) - bend), is_left * (total.max(axis=0) + bend)


def _any(masks: Mapping[Real, Array | bool], like: Array, xp: ArrayModule) -> Array:
    found = xp.zeros_like(like)
    for mask in masks.values():
        found |= mask
    return found


def _roughness(
    drives: Drives, bounds: Mapping[Real, Interval], xp: ArrayModule
) -> dict[Real, Array | bool]:
    """For each step, where its own function may do something on a far shorter scale."""
    rough = {}
    growth: dict[Real, Array | None] = {}
    for node in drives.steps:
        args = [bounds[arg] for arg in node.args]
        e_folds = [growth.get(arg) for arg in node.args]
        growth[node] = _growth(node, args, e_folds, xp)
        rough[node] = _is_rough(node, args, bounds[node], e_folds, xp)
    return rough


def _growth(
    node: Real, args: list[Interval], e_folds: list[Array | None], xp: ArrayModule
) -> Array | None:
    """By how many e-folds beyond ten an exponential has made it large; None if it holds none."""
    if node.op in ("exp", "sinh", "cosh"):
        least = args[0][0] if node.op == "exp" else magnitude(args[0], xp)[0]
        return xp.clip(least - 10, 0, 700)
    known = {k: x for k, x in enumerate(e_folds) if x is not None}
    if not known:
        return None
    match node.op:
        case "multiply" | "abs":
            return sum_of(known.values())
        case "raise" | "sqrt":
            return known[0] * (node.data or 0.5)
        case "add":
            # Only a term that dwarfs the others passes its growth on.
            sizes, most = [magnitude(arg, xp) for arg in args], xp.zeros(())
            for k, own in known.items():
                others = sum(size[1] for j, size in enumerate(sizes) if j != k)
                most = xp.fmax(most, xp.minimum(own, xp.log(sizes[k][0] / others)))
            return most
    return None


def _is_rough(
    node: Real, args: list[Interval], value: Interval, e_folds: list[Array | None], xp: ArrayModule
) -> Array | bool:
    x = args[0]
    match node.op:
        case "sin" | "cos":
            return x[1] - x[0] > 16
        case "tan":
            return (x[1] - x[0] > 1) | (value[1] - value[0] > 8 + magnitude(value, xp)[0])
        case "tanh":
            return _outruns(x, change=4, saturates_at=40, xp=xp)
        case "erf":
            return _outruns(x, change=3, saturates_at=6, xp=xp)
        case "arctan":
            return x[1] - x[0] > 4 * (1 + magnitude(x, xp)[0])
        case "arcsin" | "arccos":
            low, high = magnitude(x, xp)
            return _nears_zero((1 - high, 1 - low), None, xp)
        case "exp" | "sinh" | "cosh":
            return _outruns(x, change=8, saturates_at=745, xp=xp)
        case "divide":
            return _nears_zero(magnitude(args[1], xp), e_folds[1], xp)
        case "sqrt" | "log":
            return _nears_zero(magnitude(x, xp), e_folds[0], xp)
        case "angle":
            radius = _both(xp.hypot, magnitude(x, xp), magnitude(args[1], xp))
            return _nears_zero(radius, None, xp)
        case "raise" if node.data > 16:
            return _is_steep_power(x, node.data, xp)
        case "power":
            is_near_zero = _nears_zero(magnitude(x, xp), e_folds[0], xp)
            return is_near_zero | _is_steep_power(x, args[1][0], xp)
    return False


def _both(function: Callable[..., Array], *args: Interval) -> Interval:
    return function(*(arg[0] for arg in args)), function(*(arg[1] for arg in args))


def _outruns(x: Interval, change: float, saturates_at: float, xp: ArrayModule) -> Array:
    """For a function that is featureless far from 0, where its argument may change more."""
    x = _both(lambda end: xp.clip(end, -saturates_at, saturates_at), x)
    return x[1] - x[0] > change + magnitude(x, xp)[0] / 2


def _nears_zero(size: Interval, e_folds: Array | None, xp: ArrayModule) -> Array:
    """Whether it changes by a large factor; a larger one is allowed on the way to overflow."""
    low, high = _both(lambda end: xp.log(xp.clip(end, 1e-300, 1e300)), size)
    return high - low > math.log(8) + (0.0 if e_folds is None else e_folds / 2)


def _is_steep_power(base: Interval, exponent: Array, xp: ArrayModule) -> Array:
    logarithm = _both(lambda end: abs(exponent) * xp.log(end), magnitude(base, xp))
    return _outruns(logarithm, change=8, saturates_at=745, xp=xp)


def _is_kinked(drives: Drives, node: Real, args: list[Interval], xp: ArrayModule) -> Array | bool:
    match node.op:
        case "waveform" if node not in drives.even_waveforms:
            return node.data.has_knot_between(*args[0], xp)
        case "abs":
            return _may_change_sign(args[0])
        case "minimum" | "maximum":
            return _may_change_sign(_difference(*args))
        case "angle":
            return crosses_branch_cut(args[0], args[1])
    return False


def _difference(a: Interval, b: Interval) -> Interval:
    return a[0] - b[1], a[1] - b[0]


def _may_change_sign(x: Interval) -> Array:
    return (x[0] <= 0) & (x[1] >= 0) & (x[0] < x[1])

"""The transmon, 4 EC (n - ng)² - EJ cos φ, diagonalised in the charge basis."""

import math

import numpy as np

from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.backends.cpu.backend import CPU
from gpuflow.errors import WorkflowError
from gpuflow.expr.language.values import Value, as_count, as_real
from gpuflow.expr.matrices import recipe
from gpuflow.expr.operators import Operator
from gpuflow.expr.subsystems import Subsystem

_MOST_LEVELS = 2000
_LARGEST_RATIO = 1e6  # of EJ to EC
_CHARGES_PAST_TURNING_POINT = 16


def _cutoff(ratio: float, levels: int) -> int:
    """A charge at which every kept level has decayed below rounding.

    No level lies more than EJ above its value without the junction, which bounds the classical
    turning point. Past it, amplitudes fall faster than exponentially.
    """
    return math.ceil(math.hypot(levels / 2 + 1, math.sqrt(ratio / 2))) + _CHARGES_PAST_TURNING_POINT


def transmon(part: str, ej: Value, ec: Value, ng: Value, levels: Value) -> Operator:
    """The diagonal of "energies", or the "charge" in their basis."""
    count = as_count(levels, "the number of levels", 1, _MOST_LEVELS)
    args = [as_real(value, name) for value, name in ((ej, "EJ"), (ec, "EC"), (ng, "ng"))]
    if args[1].high <= 0:
        raise WorkflowError(f"EC must be positive, but is {args[1].high:g}")
    ratio = max(-args[0].low, args[0].high) / args[1].low if args[1].low > 0 else math.inf
    if ratio > _LARGEST_RATIO and not args[0].axes and not args[1].axes:
        raise WorkflowError(f"EJ/EC is {ratio:g}, over the limit of {_LARGEST_RATIO:g}")
    ladder = Subsystem("ladder", count)
    if not any(arg.axes for arg in args):
        matrix = _solve(CPU, part, count, *(np.array([arg.data]) for arg in args))[0]
        return Operator.of(matrix).on([ladder])
    states = 2 * _cutoff(ratio if ratio <= _LARGEST_RATIO else 1e3, count) + 1
    varying = recipe(_solve, (count, count), part, count, *args, peak_entries=states**2)
    signs = [] if part == "energies" else [Subsystem("circuit", count, matrix=varying)]
    return Operator.of(varying).on([ladder, *signs])


def _solve(backend: Backend, part: str, levels: int, ej: Array, ec: Array, ng: Array) -> Array:
    xp = backend.xp
    ratio = ej / ec
    good = (ec > 0) & (abs(ratio) <= _LARGEST_RATIO)
    cutoff = _cutoff(float(xp.where(good, abs(ratio), 0).max()), levels)
    charge, cosine = map(xp.asarray, _operators(cutoff))
    pairs = xp.rint(ng)
    offset = (ng - pairs)[:, None, None]
    ratio = xp.where(good, ratio, math.nan)[:, None, None]
    energies, states = backend.eigh(4 * charge @ charge - 8 * offset * charge - ratio * cosine)
    if part == "energies":
        above_ground = (energies[:, :levels] - energies[:, :1]) * ec[:, None]
        return above_ground[:, :, None] * xp.eye(levels)
    states = states[:, :, :levels]
    n = with_rising_signs(states.swapaxes(1, 2) @ (charge @ states), xp)
    return n + pairs[:, None, None] * xp.eye(levels)


def with_rising_signs(stack: Array, xp: ArrayModule) -> Array:
    """Real symmetric matrices, with the signs of the basis chosen so that M[k, k+1] ≥ 0."""
    signs = xp.ones(stack.shape[:2])
    signs[:, 1:] = xp.cumprod(xp.where(stack.diagonal(1, 1, 2) < 0, -1.0, 1.0), axis=1)
    return (stack + stack.swapaxes(1, 2)) / 2 * (signs[:, :, None] * signs[:, None, :])


def _operators(cutoff: int) -> tuple[np.ndarray, np.ndarray]:
    """n and cos φ in the basis of even, then odd, superpositions of the charges ±n.

    At ng = 0 high levels come in pairs that rounding cannot tell apart. In this basis they do not
    mix, so each keeps its parity.
    """
    size = 2 * cutoff + 1
    even, odd = np.arange(1, cutoff + 1), np.arange(cutoff + 1, size)
    charge = np.zeros((size, size))
    charge[even, odd] = even
    hops = np.full(size - 1, 0.5)
    hops[0], hops[cutoff] = math.sqrt(0.5), 0
    return charge + charge.T, np.diag(hops, 1) + np.diag(hops, -1)

"""What the error of a Hermitian or unitary matrix does to that which is measured in its vectors.

An error e mixes two vectors by an angle of up to e / gap. Whether that matters depends on what is
measured, so the vectors are turned by those angles and measured again.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.stacks import squared_modulus
from gpuflow.outputs import Output

UNRESOLVED = "two levels are so close that rounding leaves their modes in doubt"
WIDEST_ANGLE = 0.4  # which mixes two vectors enough to change whatever can change


def harmless_angle(tolerance: float) -> float:
    """Below it, any operator's value holds to √tolerance of that operator's size."""
    return math.sqrt(tolerance) / 2


def faithful_angle(tolerance: float) -> float:
    """Below it, a vector's squared overlap with the true one is within √tolerance of 1."""
    return min(math.sqrt(math.sqrt(tolerance)), WIDEST_ANGLE / 4)


def mixing_angles(gaps: Array, error: Array, xp: ArrayModule) -> Array:
    """(batch, n, n). Any mixture of degenerate levels is as right, so give them infinite gaps."""
    return xp.fmin(error / gaps, WIDEST_ANGLE)


def unsteady_levels(
    measure: Callable[[list[Array]], Iterable[Mapping[str, Array]]],
    vectors: Array,
    angles: Array,
    is_real: Array,
    outputs: Sequence[Output],
    sizes_of: Callable[[Mapping[str, Array]], Mapping[str, Array]],
    tolerance: float,
    xp: ArrayModule,
) -> Array:
    """The levels (batch, k) at which mixing can move an output by over √tolerance of its size.

    Args:
        measure: From several versions of the vectors to the outputs of each.
        vectors: (batch, n, k), in columns.
        angles: (batch, k, k).
        is_real: (batch,), where the vectors are real and so are their errors.
        outputs: Those that depend on the vectors. Some may be the vectors themselves.
        sizes_of: From the outputs to their sizes (batch,). The default is 1, and an output's
            largest value counts too.
    """
    widest = angles.max(axis=2)
    is_mixed, found = widest > harmless_angle(tolerance), xp.zeros(widest.shape, bool)
    if any("basis" in x.sizes for x in outputs):
        found |= widest > faithful_angle(tolerance)
    if not (outputs := [x for x in outputs if "basis" not in x.sizes]):
        return found
    before, *turned = measure([vectors, *_turned(vectors, angles, is_real, xp)])
    changes = [{x.name: abs(after[x.name] - before[x.name]) for x in outputs} for after in turned]
    sizes = sizes_of(before)
    for output in outputs:
        change = xp.hypot(*(x[output.name] for x in changes))
        largest = abs(before[output.name]).reshape(len(change), -1).max(axis=1)
        allowed = math.sqrt(tolerance) * xp.maximum(largest, sizes.get(output.name, 1.0))
        for axis in [1 + list(output.sizes).index(dim) for dim in output.level_dims]:
            by_level = change.swapaxes(1, axis).reshape(*widest.shape, -1).max(axis=2)
            found |= is_mixed & (by_level > allowed[:, None])
        if not output.level_dims:
            found |= (change.reshape(len(change), -1).max(axis=1) > allowed)[:, None]
    return found


def _turned(vectors: Array, angles: Array, is_real: Array, xp: ArrayModule) -> list[Array]:
    """In two ways, so that no matrix element is missed: a quarter turn apart, or else opposite."""
    size = angles.shape[1]
    phases = np.triu(np.exp(1j * np.random.default_rng(0).uniform(0, math.tau, (size, size))), 1)
    signs, found = np.sign(phases.real), []
    for real, other in ((signs, phases), (-signs, 1j * phases)):
        real, other = (xp.asarray(x - x.conj().T) for x in (real, other))
        turn = xp.eye(size) + angles * xp.where(is_real[:, None, None], real, other)
        found.append(vectors @ (turn / xp.sqrt(squared_modulus(turn).sum(axis=1, keepdims=True))))
    return found

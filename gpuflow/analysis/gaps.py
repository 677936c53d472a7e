"""Whether a gap between bands stays open all over a torus, between the grid's points too.

Bands can be inverted wholly inside one plaquette, and the modes at its corners then show nothing.
But H must bend sharply to do that, and the neighbouring plaquettes show by how much.
"""

import math

import numpy as np

# A gap must be so many times `error` for the modes on its two sides to be told apart.
_LEAST_GAP = 30
# And so many times the sag of a parabola, which is an eighth of its second difference.
_LEAST_GAP_OVER_SAG = 4


def stays_open(gap: np.ndarray, level: np.ndarray, modes: np.ndarray, error: np.ndarray) -> bool:
    """On a strip of the torus, whose first and last rows serve only as neighbours.

    Args:
        gap: (rows, columns), an angle between eigenphases.
        level: (rows, columns), the number of a level at its edge.
        modes: (rows, columns, basis, levels).
        error: (rows, columns), which is NaN at a point that is not good.
    """
    mode, width = np.take_along_axis(modes, level[..., None, None], axis=3)[..., 0], gap[..., None]
    of_width, of_hamiltonian = np.zeros((2, *gap.shape))
    for axis in (0, 1):
        # The two bands at the gap have H = gap (2|φ⟩⟨φ| - 1), and this is its bend times φ.
        bend, widening = -2 * width * mode, -2 * gap
        for side in (1, -1):
            other, other_width = np.roll(mode, side, axis), np.roll(width, side, axis)
            bend += other_width * (2 * other * np.vecdot(other, mode)[..., None] - mode)
            widening += other_width[..., 0]
        of_hamiltonian += np.linalg.norm(bend, axis=2)
        of_width += np.maximum(widening, 0)
    # The width alone bends at the tip of any Dirac cone, and H alone wherever the modes turn.
    sag = np.minimum(of_width, of_hamiltonian) / 8
    return bool((gap > _LEAST_GAP * error + _LEAST_GAP_OVER_SAG * sag)[1:-1].all())


def round_group(phases: np.ndarray, group: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The least gap between a group of levels and the others, and the group's level at it."""
    apart = phases[..., group, None] - np.delete(phases, group, axis=2)[..., None, :]
    gaps = abs((apart + math.pi) % math.tau - math.pi).min(axis=3, initial=math.pi)
    return gaps.min(axis=2), np.take(group, gaps.argmin(axis=2))


def round_eigenphase(phases: np.ndarray, eigenphase: float) -> tuple[np.ndarray, np.ndarray]:
    """The gap in which an eigenphase lies, and the level above it."""
    above, below = ((side * (phases - eigenphase)) % math.tau for side in (1, -1))
    return above.min(axis=2) + below.min(axis=2), above.argmin(axis=2)

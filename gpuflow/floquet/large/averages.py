"""Period averages in the modes of a large system, by Gauss's rule on short stretches."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.progress import Progress
from gpuflow.expr.drives import Drives
from gpuflow.floquet.large.series import Steps
from gpuflow.floquet.large.stretch import Motion
from gpuflow.floquet.large.terms import Measurement
from gpuflow.floquet.means import drive_integrals, drive_peaks
from gpuflow.floquet.slices import cut

# A beat turns by twice these radians at most, so the rule is exact to rounding.
_RADIANS = 8.0
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(20)


def period_averages(
    motion: Motion,
    states: Array,
    measured: Sequence[Mapping[str, Measurement]],
    tolerance: float,
    progress: Progress,
) -> dict[str, Array] | None:
    """(1/T) ∫ ⟨x(t)|O(t)|x(t)⟩ dt (1, columns) at one point, for each segment's named operators.

    Those of a kick count as delta functions. None says that too many times would be needed.
    """
    sums: dict[str, Array] = {}
    period = motion.points.value(motion.dynamics.system.period)[0]
    for (number, start, duration), named in zip(motion.period, measured, strict=True):
        rule = (
            (start, np.ones(1))
            if motion.segments[number].is_kick
            else _rule(motion, number, named, tolerance)
        )
        if rule is None:
            return None
        now, share = start, tolerance / 10 / len(measured) / (len(rule[0]) + 1)
        for time, weight in zip(rule[0][:, None], rule[1].tolist(), strict=True):
            states, now = (
                motion.stretch([(number, now, time - now)], share).apply(states, progress),
                time,
            )
            for name, measurement in named.items():
                sums[name] = sums.get(name, 0) + weight / period * measurement(states, time)
        states = motion.stretch([(number, now, start + duration - now)], share).apply(
            states, progress
        )
    return sums


def _rule(
    motion: Motion, number: int, named: Mapping[str, Measurement], tolerance: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """Rising times in a segment, and their weights."""
    (_, start, duration), (*driven, static) = motion.period[number], motion.parts[number]
    if not named:
        return np.empty(0), np.empty(0)
    own = [f for measurement in named.values() for f in measurement.drives.functions]
    drives = Drives([*motion.segments[number].drives.functions, *own])
    inputs = drives.inputs(motion.points)
    slices, unresolved = cut(drives, inputs, start, duration, CPU)
    # An operator's drives are followed as closely as if they turned the states by a radian.
    peaks = np.array([np.max(x, initial=1e-300) for x in drive_peaks(drives, inputs, slices, np)])
    norms = np.array(
        [
            *(x.norm[0] for x in driven),
            *1 / (peaks[len(driven) :] * max(duration[0], 1e-300)),
            static.extent[1][0],
        ]
    )
    steps = Steps.resolving(drives, inputs, slices[1:], norms, _RADIANS, tolerance / 10)
    if steps is None or unresolved[0]:
        return None
    times = steps.start[:, None] + steps.width[:, None] * (_NODES + 1) / 2
    return times.ravel(), np.outer(steps.width / 2, _WEIGHTS).ravel()


def mean_hamiltonian_in(motion: Motion, modes: Array) -> Array:
    """⟨x_a|∫ H dt|x_b⟩ (1, columns, columns) for modes (1, columns, n) at one point."""
    images = 0 * modes
    for segment, parts in zip(motion.segments, motion.parts, strict=True):
        integrals = *drive_integrals(segment, motion.points), motion.points.value(segment.duration)
        for part, integral in zip(parts, integrals, strict=True):
            images += float(integral[0]) * part.apply(modes)
    return modes.conj() @ images.swapaxes(1, 2)

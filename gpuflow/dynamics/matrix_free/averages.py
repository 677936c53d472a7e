"""Period averages in the modes of a large system, by Gauss's rule on short stretches."""

from collections.abc import Mapping, Sequence

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.progress import Progress
from gpuflow.dynamics.matrix_free.layers import MatrixFreeHamiltonian
from gpuflow.dynamics.matrix_free.series import Steps
from gpuflow.dynamics.matrix_free.terms import LocalExpectation
from gpuflow.dynamics.means import drive_integrals, drive_peaks
from gpuflow.dynamics.slices import cut
from gpuflow.expr.drives import Drives

# A beat turns by twice these radians at most, so the rule is exact to rounding.
_RADIANS = 8.0
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(20)


def period_averages(
    hamiltonian: MatrixFreeHamiltonian,
    states: Array,
    measured: Sequence[Mapping[str, LocalExpectation]],
    tolerance: float,
    progress: Progress,
) -> dict[str, Array] | None:
    """(1/T) ∫ ⟨x(t)|O(t)|x(t)⟩ dt (1, columns) at one point, for each segment's named operators.

    Those of a kick count as delta functions. None says that too many times would be needed.
    """
    sums: dict[str, Array] = {}
    period = hamiltonian.points.value(hamiltonian.terms.system.period)[0]
    for (number, start, duration), named in zip(hamiltonian.period, measured, strict=True):
        rule = (
            (start, np.ones(1))
            if hamiltonian.segments[number].is_kick
            else _rule(hamiltonian, number, named, tolerance)
        )
        if rule is None:
            return None
        now, share = start, tolerance / 10 / len(measured) / (len(rule[0]) + 1)
        for time, weight in zip(rule[0][:, None], rule[1].tolist(), strict=True):
            states, now = (
                hamiltonian.propagator([(number, now, time - now)], share).apply(states, progress),
                time,
            )
            for name, measurement in named.items():
                sums[name] = sums.get(name, 0) + weight / period * measurement(states, time)
        states = hamiltonian.propagator([(number, now, start + duration - now)], share).apply(
            states, progress
        )
    return sums


def _rule(
    hamiltonian: MatrixFreeHamiltonian,
    number: int,
    named: Mapping[str, LocalExpectation],
    tolerance: float,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Rising times in a segment, and their weights."""
    (_, start, duration), (*driven, static) = hamiltonian.period[number], hamiltonian.parts[number]
    if not named:
        return np.empty(0), np.empty(0)
    own = [f for measurement in named.values() for f in measurement.drives.functions]
    drives = Drives([*hamiltonian.segments[number].drives.functions, *own])
    inputs = drives.inputs(hamiltonian.points)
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


def mean_hamiltonian_in(hamiltonian: MatrixFreeHamiltonian, modes: Array) -> Array:
    """⟨x_a|∫ H dt|x_b⟩ (1, columns, columns) for modes (1, columns, n) at one point."""
    images = 0 * modes
    for segment, parts in zip(hamiltonian.segments, hamiltonian.parts, strict=True):
        integrals = (
            *drive_integrals(segment, hamiltonian.points),
            hamiltonian.points.value(segment.duration),
        )
        for part, integral in zip(parts, integrals, strict=True):
            images += float(integral[0]) * part.apply(modes)
    return modes.conj() @ images.swapaxes(1, 2)

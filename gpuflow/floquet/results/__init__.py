"""The optional results of a Floquet sweep. Each is one module here, and one entry in the table."""

from gpuflow.floquet.results import (
    average_energy,
    gap_ratio,
    micromotion,
    modes,
    observables,
    propagator,
    transition_probability,
)
from gpuflow.floquet.results.base import Result

# A store has its results in this order.
RESULTS: tuple[type[Result], ...] = (
    modes.Modes,
    propagator.Propagator,
    micromotion.Micromotion,
    average_energy.AverageEnergy,
    transition_probability.TransitionProbability,
    gap_ratio.GapRatio,
    observables.Expect,
    observables.Average,
)

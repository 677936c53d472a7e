"""What can be measured in modes, eigenvectors, steady states and evolving states.

Each measurement is one module here, and one line in the table.
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from gpuflow.measure.measurement import Kind, Measurement

# A store has its results in this order.
_TABLE = (
    "state:State",
    "modes:Modes",
    "propagator:Propagator",
    "micromotion:Micromotion",
    "average_energy:AverageEnergy",
    "transition_probability:TransitionProbability",
    "gap_ratio:GapRatio",
    "average_energy:Unfolded",
    "baths:Baths",
    "observables:Expect",
    "observables:Average",
    "entanglement:Entanglement",
    "harmonics:Harmonics",
    "decay_rates:DecayRates",
    "two_times:Correlation",
    "two_times:Emission",
)
MEASUREMENTS: tuple[type[Measurement[Any]], ...] = tuple(
    resolve_name(f"{__name__}.{line}") for line in _TABLE
)


def offered(*kinds: Kind) -> list[type[Measurement[Any]]]:
    """Those that can be made in any of these kinds of state."""
    return [x for x in MEASUREMENTS if set(kinds) & set(x.kinds)]


def requested(workflow: Mapping[str, Any], *kinds: Kind) -> list[type[Measurement[Any]]]:
    return [x for x in offered(*kinds) if x.names(workflow)]

"""The optional results of a Floquet sweep. Each is one module here, and one line in the table."""

from pkgutil import resolve_name

from gpuflow.floquet.results.base import Result

# A store has its results in this order.
_TABLE = (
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
)
RESULTS: tuple[type[Result], ...] = tuple(resolve_name(f"{__name__}.{line}") for line in _TABLE)

"""From a workflow's keys to its measurements, in the same way for every workload."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

from gpuflow.dynamics.truncation import LastLevel
from gpuflow.engine.workload import Correction
from gpuflow.errors import Key
from gpuflow.inputs.axes import axis_of
from gpuflow.inputs.names import Namespace
from gpuflow.inputs.settings import SweepSettings
from gpuflow.measure import offered, requested
from gpuflow.measure.entanglement import Entanglement
from gpuflow.measure.measurement import Kind, Problem, WorkflowValues
from gpuflow.measure.measurements import Measurements
from gpuflow.measure.truncation import Truncation
from gpuflow.outputs import Output
from gpuflow.workloads.common.corrections import EXCHANGE_SIGNS, applying
from gpuflow.workloads.common.factors import dims_of
from gpuflow.workloads.common.swept import name_of, operator_at, operators_at, require_free


def keys_for(*kinds: Kind) -> Any:
    """A base for the model of a workload's keys, with those of its measurements."""
    return type("MeasurementKeys", tuple(x.Keys for x in reversed(offered(*kinds)) if x.Keys), {})


def saved_in(*kinds: Kind) -> list[str]:
    """The words that `save` takes."""
    return [x.name for x in offered(*kinds) if x.is_saved]


def expressions_of(settings: SweepSettings, *kinds: Kind) -> dict[Key, Any]:
    wanted = requested(dict(settings), *kinds)
    return {
        key: x for measurement in wanted for key, x in measurement.expressions(settings).items()
    }


def values_of(
    settings: SweepSettings, names: Namespace, operators: Iterable[Key], size: int
) -> WorkflowValues:
    """`operators` are the keys that make up the system, which has so many states."""
    given = WorkflowValues(
        settings,
        lambda *key: names.values[name_of(key)],
        partial(operator_at, names, size),
        partial(operators_at, names, size),
        lambda key: axis_of((key,), getattr(settings, key), names.values[name_of((key,))]),
        cache(partial(dims_of, names, list(map(name_of, operators)), size)),
    )
    if name_of(("dims",)) in names.values:
        given.dims()  # wrong ones are refused even if nothing uses them
    return given


def measurements_of(
    problem: Problem, given: WorkflowValues, last_levels: Sequence[LastLevel] = ()
) -> Measurements:
    """`last_levels` are those that no state may reach."""
    members = [x(problem, given) for x in requested(dict(given.settings), problem.kind)]
    watching = [Truncation(problem, given, list(last_levels))] if last_levels else []
    return Measurements(problem, [*members, *watching])


def require_free_names(
    measurements: Measurements, own: Sequence[Output], taken: Sequence[str]
) -> None:
    """A name that the user has chosen may be no other output's, and none of those `taken`."""
    for member in (x for x in reversed(measurements.members) if not x.is_saved):
        for output in member.outputs():
            others = [*own, *measurements.outputs]
            others.remove(output)
            require_free(member.name, output.name, [*others, output._replace(name="")], taken)


def entropy_corrections(measurements: Measurements) -> tuple[Correction, ...]:
    cuts = (
        cut for x in measurements.members if isinstance(x, Entanglement) for cut in x.cuts.values()
    )
    return applying({EXCHANGE_SIGNS: any(cut.needs_signs for cut in cuts)})

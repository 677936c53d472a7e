"""From a workflow with `generator` or `collapse` to its linear system and outputs."""

from dataclasses import replace

from gpuflow import limits
from gpuflow.engine.workload import Output
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.grid import Grid
from gpuflow.floquet.linear.lindblad import liouvillian
from gpuflow.floquet.results.measurements import Wanted
from gpuflow.floquet.system import System
from gpuflow.inputs.names import Namespace
from gpuflow.workloads.common.swept import operator_at
from gpuflow.workloads.floquet.outputs import with_observables
from gpuflow.workloads.floquet.settings import FloquetSettings


def refuse_unsupported(settings: FloquetSettings) -> None:
    kind = "collapse" if settings.generator is None else "generator"
    unsupported = {
        "collapse": settings.generator is not None and settings.collapse is not None,
        "track": settings.track is not None,
        "sector": bool(settings.sector),
        "method": settings.method != "propagator",
        "average": kind == "generator" and bool(settings.average),
    }
    for key, is_given in unsupported.items():
        if is_given:
            what = "sambe" if key == "method" else "this key"
            raise WorkflowError(f"{what} cannot be used with {kind}", (key,))
    allowed = {"modes", "propagator"} if kind == "generator" else set()
    if others := sorted(set(settings.save) - allowed):
        raise WorkflowError(f"{others[0]} cannot be saved with {kind}", ("save",))


def general(system: System) -> System:
    return replace(system, segments=tuple(replace(s, is_hermitian=False) for s in system.segments))


def damped(closed: System, names: Namespace, count: int) -> System:
    """The Lindblad equation with the first `count` entries of `collapse`. Kicks take no time."""
    if closed.size > limits.OPEN_SYSTEM_SIZE:
        raise WorkflowError(
            f"an open system of {closed.size:,} levels is over the limit of "
            f"{limits.OPEN_SYSTEM_SIZE}: its map has the square of that many rows",
            ("collapse",),
        )
    collapse = [operator_at(names, closed.size, "collapse", i) for i in range(count)]
    with blame("collapse"):
        segments = tuple(
            replace(s, hamiltonian=liouvillian(s.hamiltonian, [] if s.is_kick else collapse))
            for s in closed.segments
        )
    return general(replace(closed, size=closed.size**2, segments=segments))


def outputs_of(
    system: System, closed: System | None, grid: Grid, wanted: Wanted
) -> tuple[Output, ...]:
    n, levels = (closed or system).size, {"level": system.size}
    square = {"row": n, "column": n}
    outputs = [
        Output("multiplier", levels, "complex128", "Floquet multiplier"),
        Output("exponent", levels, "complex128", "Floquet exponent"),
        Output("error", {}, "float64", "estimated relative error of the one-period map"),
    ]
    if closed is not None:
        outputs.append(Output("steady_state", square, "complex128", "steady state at t = 0"))
    if "modes" in wanted.save:
        outputs.append(Output("modes", {"basis": n, **levels}, "complex128", "modes at t = 0"))
    if "propagator" in wanted.save:
        outputs.append(Output("propagator", square, "complex128", "one-period map"))
    return with_observables(outputs, {} if closed else levels, system, grid, wanted)

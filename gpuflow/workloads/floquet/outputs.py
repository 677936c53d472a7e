"""What a Floquet sweep writes."""

from gpuflow.engine.workload import Output
from gpuflow.expr.grid import Grid
from gpuflow.expr.operators import Operator
from gpuflow.expr.real import ZERO
from gpuflow.floquet.results.measurements import Wanted
from gpuflow.floquet.sector import restricted
from gpuflow.floquet.system import Segment, System
from gpuflow.inputs.names import Namespace
from gpuflow.workloads.common.swept import operator_at, overlap_output, require_free
from gpuflow.workloads.floquet.precheck import is_hermitian
from gpuflow.workloads.floquet.settings import FloquetSettings


def wanted_of(settings: FloquetSettings, names: Namespace, system: System) -> Wanted:
    def operators(section: str) -> dict[str, Operator]:
        return {
            name: operator_at(names, system.users_size, section, name)
            for name in getattr(settings, section)
        }

    return Wanted(
        frozenset(settings.save), operators("expect"), operators("average"), settings.times
    )


def in_the_sector(wanted: Wanted, system: System) -> Wanted:
    if system.embedding is None:
        return wanted
    expect, average = (
        {name: restricted(operator, system.embedding) for name, operator in named.items()}
        for named in (wanted.expect, wanted.average)
    )
    return Wanted(wanted.save, expect, average, wanted.times)


def outputs_of(system: System, grid: Grid, wanted: Wanted, track: str | None) -> tuple[Output, ...]:
    n, levels = system.users_size, {"level": system.size}
    zone = () if system.omega.constant is None else (("omega", system.omega.constant),)
    optional = (
        overlap_output(system.size, track or ""),
        Output("modes", {"basis": n, **levels}, "complex128", "Floquet modes at t = 0"),
        Output("propagator", {"row": n, "column": n}, "complex128", "propagator over one period"),
        Output(
            "micromotion",
            {"time": wanted.times, "basis": n, **levels},
            "complex128",
            "Floquet modes in time",
        ),
        Output("average_energy", levels, "float64", "period average of H"),
        Output(
            "transition_probability",
            {"final": n, "initial": n},
            "float64",
            "long-time transition probability",
        ),
        Output("gap_ratio", {}, "float64", "mean ratio of neighbouring gaps"),
    )
    chosen = wanted.save | {"overlap"} if track else wanted.save
    outputs = [
        Output("quasienergy", levels, "float64", "quasienergy, in [-ω/2, ω/2)", zone),
        Output("error", {}, "float64", "estimated error of the eigenphases"),
        *(output for output in optional if output.name in chosen),
    ]
    return with_observables(outputs, levels, system, grid, wanted)


def with_observables(
    outputs: list[Output], sizes: dict[str, int], system: System, grid: Grid, wanted: Wanted
) -> tuple[Output, ...]:
    for section, when in (("expect", "at t = 0"), ("average", "averaged over a period")):
        for name, operator in getattr(wanted, section).items():
            require_free(section, name, outputs, grid.names)
            is_real = is_hermitian(Segment(operator, ZERO, system.period), grid, 0.0)
            outputs.append(
                Output(name, sizes, "float64" if is_real else "complex128", f"{name}, {when}")
            )
    return tuple(outputs)

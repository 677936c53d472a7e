"""A Floquet sweep as the engine sees it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.engine.workload import Coordinate, Output, Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.language.values import as_constant
from gpuflow.floquet import sambe
from gpuflow.floquet.results.measurements import Wanted
from gpuflow.floquet.system import System
from gpuflow.inputs.document import Document
from gpuflow.inputs.files import Files
from gpuflow.inputs.names import TOLERANCE, Namespace
from gpuflow.workloads.common import swept
from gpuflow.workloads.floquet import linear
from gpuflow.workloads.floquet.linear_solver import LinearProblem, LinearSolver
from gpuflow.workloads.floquet.outputs import in_the_sector, outputs_of, wanted_of
from gpuflow.workloads.floquet.precheck import precheck
from gpuflow.workloads.floquet.settings import FloquetSettings
from gpuflow.workloads.floquet.solver import Problem, Solver
from gpuflow.workloads.floquet.system import (
    Part,
    definitions,
    expressions,
    in_sector,
    parts_of,
    system_of,
)

_MATRICES_PER_POINT = 10  # complex, alive at once
_COPIES_OF_AN_OUTPUT = 4
_PRODUCTS_PER_ROUGH_STEP = 150  # with generator or collapse: several runs, each with more steps
_BYTES_OF_SMALL_THINGS = 1500  # the survey's samples, mostly
_ALWAYS_USED = {(section, name) for section in ("parameters", "sweep") for name in ("T", "omega")}


def build(settings: FloquetSettings, document: Document) -> Workload:
    parts = parts_of(settings)
    names = Namespace(settings, definitions(settings, parts), Files(document.folder))
    names.refuse_unused(document.added - _ALWAYS_USED)
    tolerance = as_constant(names.values[TOLERANCE], "it")
    swept.require_axis(settings.track, names.grid)
    idle = bool(settings.average or settings.save or settings.collapse)
    system = system_of(names, parts, periodic=settings.steps is None, idle=idle)
    is_unitary = settings.generator is None and settings.collapse is None
    job = (_unitary if is_unitary else _linear)(settings, names, system, parts, tolerance)
    coordinates = swept.coordinates(names, job.outputs)
    if "micromotion" in settings.save:
        coordinates += (
            Coordinate("time", ("time",), "float64", partial(_fractions, settings.times)),
        )
    keys = [("T",), *expressions(settings)]
    identity, later_keys = swept.identity(settings, names, _plain_identity(settings), keys)
    return Workload(
        name="floquet",
        summary=f"{job.size} x {job.size} matrices, tolerance {tolerance:g}",
        sizes=dict(zip(names.grid.names, names.grid.shape, strict=True)),
        outputs=job.outputs,
        coordinates=coordinates,
        solver=job.solver,
        core_seconds=job.core_seconds,
        working_bytes=job.working_bytes,
        identity=identity,
        later_keys=later_keys,
        revision=2,
        resolved=swept.resolved(settings, names),
        input_paths=(*names.files.paths, *document.own_path),
        whole_axis=settings.track,
    )


class _Job(NamedTuple):
    size: int
    outputs: tuple[Output, ...]
    solver: Callable[[Backend], Any]
    core_seconds: float
    working_bytes: int


def _unitary(
    settings: FloquetSettings, names: Namespace, system: System, parts: list[Part], tolerance: float
) -> _Job:
    grid, is_sambe, tracked = names.grid, settings.method == "sambe", settings.track is not None
    system = in_sector(system, names, len(settings.sector or []))
    if is_sambe:
        _check_sambe(settings, system)
    steps = precheck(system, grid, tolerance, parts, names.definitions["T"].key)
    wanted = wanted_of(settings, names, system)
    outputs = outputs_of(system, grid, wanted, settings.track)
    problem = Problem(
        system, grid, tolerance, is_sambe, tracked, in_the_sector(wanted, system), outputs
    )
    seconds = _core_seconds(system, steps, wanted, is_sambe)
    return _Job(
        system.size, outputs, partial(Solver, problem), seconds, _working_bytes(system, outputs)
    )


def _linear(
    settings: FloquetSettings, names: Namespace, system: System, parts: list[Part], tolerance: float
) -> _Job:
    linear.refuse_unsupported(settings)
    grid, period_key, closed = names.grid, names.definitions["T"].key, None
    wanted = wanted_of(settings, names, system)
    if settings.collapse is None:
        system = linear.general(system)
    else:
        closed, system = system, linear.damped(system, names, len(settings.collapse))
        precheck(closed, grid, tolerance, parts, period_key)
        parts = [part._replace(operator=("collapse",)) for part in parts]
    steps = precheck(system, grid, tolerance, parts, period_key) + len(system.segments)
    outputs = linear.outputs_of(system, closed, grid, wanted)
    solver = partial(LinearSolver, LinearProblem(system, closed, grid, tolerance, wanted, outputs))
    seconds = _PRODUCTS_PER_ROUGH_STEP * steps * _product_seconds(system.size)
    return _Job(system.size, outputs, solver, seconds, _working_bytes(system, outputs))


def _check_sambe(settings: FloquetSettings, system: System) -> None:
    with blame("method"):
        if settings.steps is not None:
            raise WorkflowError(
                "sambe cannot take steps: the harmonics of a jump or a kick fall off too slowly "
                "for any cutoff; use method: propagator"
            )
        if system.size > (most := sambe.LARGEST_MATRIX // (8 * sambe.FIRST_CUTOFF)):
            raise WorkflowError(
                f"sambe takes up to {most} levels, not {system.size}; use method: propagator"
            )


def _fractions(count: int, positions: np.ndarray) -> np.ndarray:
    return np.asarray(positions / count)


def _product_seconds(size: int) -> float:
    return 1.3e-10 * size**3 + 1e-7 * size


def _core_seconds(system: System, steps: float, wanted: Wanted, is_sambe: bool) -> float:
    """A step is 20 products and 20 rows of phases; the eigenproblem is worth about 10 products."""
    n = system.size
    products = 20 * steps + 10 + len(system.segments)
    if wanted.needs_paths:
        products += 40 * steps + 100 * len(system.segments)
    return _product_seconds(n) * products + is_sambe * 1e-9 * (40 * n) ** 3


def _working_bytes(system: System, outputs: tuple[Output, ...]) -> int:
    results = _COPIES_OF_AN_OUTPUT * sum(output.bytes_per_point for output in outputs)
    return 16 * _MATRICES_PER_POINT * system.entries_per_point + results + _BYTES_OF_SMALL_THINGS


def _plain_identity(settings: FloquetSettings) -> dict[str, str]:
    """A key at its default is left out, so that adding one strands no store."""
    decisive = {
        "workflow": "floquet",
        "save": ", ".join(sorted(set(settings.save))),
    }
    if settings.method != "propagator":
        decisive["method"] = settings.method
    if settings.collapse == []:
        decisive["collapse"] = ""
    if settings.track is not None:
        decisive["track"] = settings.track
    if "micromotion" in settings.save:
        decisive["times"] = str(settings.times)
    return decisive

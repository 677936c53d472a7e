"""A Floquet sweep as the engine sees it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.engine.workload import Identity, Output, Status, Workload
from gpuflow.errors import WorkflowError, blame, dotted
from gpuflow.expr.grid import Grid
from gpuflow.expr.points import Points
from gpuflow.expr.values import as_constant
from gpuflow.floquet.spectrum import FloquetSolver
from gpuflow.floquet.system import System
from gpuflow.spec.document import Document
from gpuflow.spec.files import Files
from gpuflow.spec.identity import Fingerprints
from gpuflow.spec.names import Namespace
from gpuflow.workloads import swept
from gpuflow.workloads.floquet.precheck import precheck
from gpuflow.workloads.floquet.settings import FloquetSettings
from gpuflow.workloads.floquet.system import Part, definitions, name_of, parts_of, system_of

_MATRICES_PER_POINT = 10  # complex, alive at once
_BYTES_OF_SMALL_THINGS = 1500  # the survey's samples, mostly


@dataclass(frozen=True)
class Problem:
    system: System
    grid: Grid
    tolerance: float
    save: frozenset[str]


class Solver:
    def __init__(self, problem: Problem, backend: Backend) -> None:
        self._problem, self._backend = problem, backend
        self._solver = FloquetSolver(problem.system, problem.tolerance, backend)

    def methods(self) -> set[str]:
        return self._solver.methods()

    def compute(self, points: np.ndarray) -> dict[str, np.ndarray]:
        problem, to_host = self._problem, self._backend.to_host
        spectrum = self._solver.solve(
            Points(problem.grid, points, self._backend),
            modes="modes" in problem.save,
            propagator="propagator" in problem.save,
        )
        names = ("quasienergy", "error", *problem.save)
        arrays = {name: to_host(getattr(spectrum, name)) for name in names}
        status = np.full(len(points), Status.NOT_CONVERGED, np.uint8)
        status[arrays["error"] <= problem.tolerance] = Status.GOOD
        status[to_host(spectrum.invalid)] = Status.INVALID
        return arrays | {"status": status}


def build(settings: FloquetSettings, document: Document) -> Workload:
    parts = parts_of(settings)
    names = Namespace(settings, definitions(settings, parts), Files(document.folder))
    names.refuse_unused(
        document.added - {(s, n) for s in ("parameters", "sweep") for n in ("T", "omega")}
    )
    with blame("tolerance"):
        tolerance = as_constant(names.values[name_of(("tolerance",))], "it")
        if not 0 < tolerance < 1:
            raise WorkflowError(f"must be between 0 and 1, but is {tolerance:g}")
    system = system_of(names, parts, periodic=settings.steps is None)
    outputs = _outputs(system.size, settings.save)
    coordinates = swept.coordinates(names, outputs)
    steps = precheck(system, names.grid, tolerance, parts, names.definitions["T"].key)
    return Workload(
        name="floquet",
        summary=f"{system.size} x {system.size} matrices, tolerance {tolerance:g}",
        sizes=dict(zip(names.grid.names, names.grid.shape, strict=True)),
        outputs=outputs,
        coordinates=coordinates,
        solver=partial(Solver, Problem(system, names.grid, tolerance, frozenset(settings.save))),
        core_seconds=_core_seconds(system, steps),
        working_bytes=16 * _MATRICES_PER_POINT * system.entries_per_point + _BYTES_OF_SMALL_THINGS,
        identity=_identity(settings, names, parts),
        resolved=swept.resolved(settings, names),
        input_paths=(
            *names.files.paths,
            *([str(document.path.resolve())] if document.path else []),
        ),
    )


def _outputs(n: int, save: Collection[str]) -> tuple[Output, ...]:
    always = (
        Output("quasienergy", {"level": n}, "float64", "quasienergy, in [-ω/2, ω/2)"),
        Output("error", {}, "float64", "estimated error of the eigenphases"),
    )
    optional = (
        Output("modes", {"basis": n, "level": n}, "complex128", "Floquet modes at t = 0"),
        Output("propagator", {"row": n, "column": n}, "complex128", "propagator over one period"),
    )
    return always + tuple(output for output in optional if output.name in save)


def _core_seconds(system: System, steps: float) -> float:
    """A step is 20 products and 20 rows of phases; the eigenproblem is worth about 10 products."""
    n = system.size
    product = 1.3e-10 * n**3 + 1e-7 * n
    return product * (20 * steps + 10 + len(system.segments))


def _identity(settings: FloquetSettings, names: Namespace, parts: list[Part]) -> Identity:
    marks = Fingerprints(names)
    keys = [("tolerance",), *(key for part in parts for key in part if key is not None)]
    decisive = {
        "workflow": "floquet",
        "T": marks.of("T"),
        **{dotted(key): marks.of(name_of(key)) for key in keys},
        "save": ", ".join(sorted(set(settings.save))),
    }
    return Identity(decisive | marks.common(), marks.explanations())

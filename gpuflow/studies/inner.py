"""A workload inside a study, which asks it for any number of points."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.backends.batches import Batcher, even_parts
from gpuflow.backends.progress import uncounted
from gpuflow.engine.plan import batch_points
from gpuflow.engine.workload import Batch, LineSolver, Provenance, Workload
from gpuflow.expr.language.values import as_constant
from gpuflow.inputs.names import TOLERANCE
from gpuflow.inputs.settings import SweepSettings
from gpuflow.outputs import Output
from gpuflow.solution import Solution
from gpuflow.workloads.common.swept import require_free

Build = Callable[[SweepSettings], Workload]


class InnerSolver:
    """Builds the workload's solver on first use, and cuts what it is given into batches."""

    def __init__(self, workload: Workload, backend: Backend) -> None:
        self.workload, self._backend = workload, backend
        self._batcher = Batcher(batch_points(workload.cost, backend.batch_bytes()), backend)
        self.methods: set[str] = set()

    @cached_property
    def _solver(self) -> LineSolver:
        return cast(LineSolver, self.workload.solver(self._backend))

    def compute(self, batch: Batch) -> Solution:
        with uncounted():
            found = self.workload.in_batches(self._solver.compute, batch, self._batcher)
        self.methods = self.methods | self._solver.methods
        return found

    def follow(self, lines: Batch, state: Any) -> tuple[Solution, Any]:
        """The state is that of each band of lines that is followed together."""
        bands = state or [(x, None) for x in even_parts(len(lines.points), self._batcher.size)]
        with uncounted():
            found = [self._follow_band(lines.take(band), own) for band, own in bands]
        self.methods = self.methods | self._solver.methods
        whole = Solution.joined([part for part, _ in found])
        flat = whole.map(lambda x: x.reshape(lines.points.size, *x.shape[2:]))
        return flat, [(band, own) for (band, _), (_, own) in zip(bands, found, strict=True)]

    def _follow_band(self, lines: Batch, state: Any) -> tuple[Solution, Any]:
        def followed(stretch: Batch) -> Solution:
            nonlocal state
            found, state = self._solver.follow(stretch, state)
            return found.reshaped(stretch.points.shape)

        count, length = lines.points.shape
        parts = self._batcher.run(followed, lines.stretch, length, count)
        return Solution.joined(parts, axis=1), state


def widest(workloads: Sequence[Workload]) -> tuple[Output, ...]:
    """Outputs that can hold those of each of these."""
    return tuple(
        own[0]._replace(
            sizes={dim: max(x.sizes[dim] for x in own) for dim in own[0].sizes},
            dtype=np.result_type(*(x.dtype for x in own)).name,
            details=tuple(x for x in own[0].details if all(x in y.details for y in own)),
        )
        for own in zip(*(x.outputs for x in workloads), strict=True)
    )


def with_outputs(workload: Workload, section: str, added: Iterable[Output]) -> tuple[Output, ...]:
    """Its own and these, whose names must be free. A clash is blamed on that section."""
    outputs, taken = list(workload.outputs), [x.name for x in workload.coordinates]
    for output in added:
        # It may not be named like one of its own dimensions either.
        require_free(section, output.name, [*outputs, output._replace(name="")], taken)
        outputs.append(output)
    return tuple(outputs)


def stepping_tolerance(settings: SweepSettings, workload: Workload) -> float | None:
    """None if it has none, or if a smaller one would only flag more points."""
    names = workload.names
    if names is None or TOLERANCE not in names.values or settings.workflow == "eig":
        return None
    return as_constant(names.values[TOLERANCE], "it")


def merged_provenance(given: Workload, others: Sequence[Workload]) -> Provenance:
    """That of the workflow as it is written, with the faults that bear on its variants too."""
    faults = {x: None for workload in (given, *others) for x in workload.provenance.corrections}
    return replace(given.provenance, corrections=tuple(faults))

"""What workloads over input stacks share: coordinates, name clashes and the workflow's record."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from gpuflow.engine.workload import Identity, Provenance, names_taken
from gpuflow.errors import WorkflowError
from gpuflow.inputs.settings import Settings
from gpuflow.inputs.stacks import Labels, Stack
from gpuflow.linalg.dispatch import working_type
from gpuflow.outputs import Coordinate, Output


def coordinates(
    sizes: Mapping[str, int], labels: Iterable[Labels], outputs: Sequence[Output]
) -> tuple[Coordinate, ...]:
    """The input's coordinates along the dimensions that the results have."""
    dims = {dim for output in outputs for dim in output.sizes}
    kept = [x for x in labels if set(x.dims) <= {*sizes, *dims}]
    taken = names_taken(outputs)
    for name in (*sizes, *(x.name for x in kept if x.dims != (x.name,))):
        if name in taken:
            raise WorkflowError(f"its '{name}' would clash with {taken[name]}; rename it there")
    if reserved := [x.name for x in kept if x.name.startswith((".", "__"))]:
        raise WorkflowError(f"zarr keeps names like '{reserved[0]}' for itself; rename it there")
    found = []
    for name, own_dims, values, attributes in kept:
        dtype = "str" if values.dtype.kind == "U" else values.dtype.name
        found.append(Coordinate(name, own_dims, dtype, values.ravel().take, attributes))
    return tuple(found)


def provenance(
    settings: Settings, decisive: dict[str, str], stacks: Mapping[str, Stack], paths: Iterable[str]
) -> Provenance:
    # Stores of the first revision took packed arrays as they are stored.
    unpacking = {
        f"the unpacking of {key}": partial(_is_as_stored, stack)
        for key, stack in stacks.items()
        if stack.unpacked is not None
    }
    decisive = {"workflow": settings.workflow, **decisive, **dict.fromkeys(unpacking, "applied")}
    keys = settings.recorded()
    resolved = json.dumps(
        keys, default=lambda x: f"<array of shape {np.shape(x)}>", ensure_ascii=False
    )
    return Provenance(Identity(decisive, {}), resolved, tuple(paths), later_keys=unpacking)


def _is_as_stored(stack: Stack, recorded_workflow: str) -> bool:
    assert stack.unpacked is not None
    is_same_type = working_type(stack.dtype) == working_type(stack.unpacked.array.dtype)
    return is_same_type and stack.unpacked.changes_nothing()

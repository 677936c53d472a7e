"""What workloads over input stacks share: coordinates, name clashes and the workflow's record."""

import json
from collections.abc import Iterable, Mapping, Sequence

from gpuflow.engine.workload import Identity, Provenance, names_taken
from gpuflow.errors import WorkflowError
from gpuflow.inputs.arrays.python_objects import recorded_array
from gpuflow.inputs.labels import Labels
from gpuflow.inputs.settings import Settings
from gpuflow.inputs.stacks import Stack
from gpuflow.outputs import Coordinate, Output
from gpuflow.workloads.common import corrections


def coordinates(
    sizes: Mapping[str, int],
    labels: Iterable[Labels],
    outputs: Sequence[Output],
    optional: Iterable[Labels] = (),
) -> tuple[Coordinate, ...]:
    """The input's coordinates along the dimensions that the results have.

    An optional one is left out if its name cannot be used.
    """
    dims = {*sizes, *(dim for output in outputs for dim in output.sizes)}
    kept = [x for x in labels if set(x.dims) <= dims]
    taken = names_taken(outputs)
    for name in (*sizes, *(x.name for x in kept if x.dims != (x.name,))):
        if name in taken:
            raise WorkflowError(f"its '{name}' would clash with {taken[name]}; rename it there")
    if reserved := [x.name for x in kept if not is_array_name(x.name)]:
        raise WorkflowError(f"zarr keeps names like '{reserved[0]}' for itself; rename it there")
    used = {*taken, *sizes, *(x.name for x in kept)}
    kept += [
        x for x in optional if x.dims[0] in dims and is_array_name(x.name) and x.name not in used
    ]
    found = []
    for name, own_dims, values, attributes in kept:
        dtype = "str" if values.dtype.kind == "U" else values.dtype.name
        found.append(Coordinate(name, own_dims, dtype, values.ravel().take, attributes))
    return tuple(found)


def is_array_name(name: str) -> bool:
    """Whether zarr takes it for the name of one array."""
    has_separator = "/" in name or "\\" in name
    return name not in ("", "zarr.json") and not name.startswith((".", "__")) and not has_separator


def provenance(
    settings: Settings, decisive: dict[str, str], stacks: Mapping[str, Stack], paths: Iterable[str]
) -> Provenance:
    unpacking = [f"the unpacking of {key}" for key, x in stacks.items() if x.unpacked is not None]
    decisive = {"workflow": settings.workflow, **decisive, **dict.fromkeys(unpacking, "applied")}
    resolved = json.dumps(settings.recorded(), default=recorded_array, ensure_ascii=False)
    return Provenance(
        Identity(decisive, {}),
        resolved,
        tuple(paths),
        input_keys=(*stacks, *(f"the unpacking of {key}" for key in stacks)),
        corrections=corrections.of_stacks(stacks.values()),
    )

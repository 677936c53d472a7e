"""A result that is gathered in the driver's memory and not stored."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow import limits
from gpuflow.engine.plan import Layout
from gpuflow.engine.workload import Workload
from gpuflow.errors import WorkflowError
from gpuflow.solution import STATUS

if TYPE_CHECKING:
    import xarray


def require_fit(workload: Workload) -> None:
    size = workload.points * workload.bytes_per_point
    if size > limits.IN_MEMORY_BYTES:
        raise WorkflowError(
            f"the result takes {size / 2**30:,.1f} GiB, over the limit of "
            f"{limits.IN_MEMORY_BYTES // 2**30} GiB for one in memory; give an output",
            ("output",),
        )


class MemoryResult:
    def __init__(self, workload: Workload, layout: Layout) -> None:
        self._workload, self._layout = workload, layout
        self._outputs = (*workload.outputs, STATUS)
        self._arrays = {o.name: np.zeros(layout.shape + o.shape, o.dtype) for o in self._outputs}
        self.attributes: dict[str, Any] = {}

    def write(self, number: int, arrays: Mapping[str, np.ndarray]) -> None:
        for name, values in arrays.items():
            self._arrays[name][self._layout.region(number)] = values

    def dataset(self) -> "xarray.Dataset":
        import xarray

        coordinates = {}
        for name, dims, _, values, attributes in self._workload.coordinates:
            shape = [self._workload.all_sizes[dim] for dim in dims]
            array = values(np.arange(math.prod(shape))).reshape(shape)
            coordinates[name] = dims, array, attributes
        variables = {}
        for output in self._outputs:
            dims = (*self._layout.without(output.without).names, *output.sizes)
            array = self._arrays[output.name][self._layout.first_along(output.without)]
            variables[output.name] = dims, array, output.attributes
        return xarray.decode_cf(xarray.Dataset(variables, coordinates, self.attributes))

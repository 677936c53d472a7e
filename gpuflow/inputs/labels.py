"""An input's coordinates, carried over to its rows, its columns and its leading dimensions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpuflow.inputs.arrays.found import FoundArray
from gpuflow.inputs.arrays.packing import decoded

if TYPE_CHECKING:
    from xarray import Variable

MATRIX_DIMS = ("row", "column")


class Labels(NamedTuple):
    """A coordinate of the input. Dates stay as the numbers and attributes that encode them."""

    name: str
    dims: tuple[str, ...]
    values: np.ndarray
    attributes: dict[str, Any]

    def decoded(self) -> np.ndarray:
        """With dates as dates, since two inputs may count them from different days."""
        calendar = {key: x for key, x in self.attributes.items() if key in ("units", "calendar")}
        return decoded(self.values, calendar) if calendar else self.values


def labels_of(found: FoundArray, sides: Sequence[Sequence[int]]) -> list[Labels]:
    """`sides` are the axes that make the rows, and those that make the columns.

    A side of one axis takes over that axis's coordinate, as `row` or `column`. In a joined side,
    each axis gives a coordinate of its own name, from which the side can be unstacked.
    """
    if found.dims is None:
        return []
    sizes = dict(zip(found.dims, found.shape, strict=True))
    groups = {
        side: [found.dims[axis] for axis in axes]
        for side, axes in zip(MATRIX_DIMS, sides, strict=True)
    }
    labels = {name: _encoded(name, variable) for name, variable in found.coordinates.items()}
    for dim in (dim for group in groups.values() if len(group) > 1 for dim in group):
        labels.setdefault(dim, Labels(dim, (dim,), np.arange(sizes[dim]), {}))
    renamed = {group[0]: side for side, group in groups.items() if len(group) == 1}
    moved = (
        _along_sides(x, groups, sizes)._replace(name=renamed.get(x.name, x.name))
        for x in labels.values()
    )
    return sorted(moved, key=lambda x: x.name)


def side_names(
    found: FoundArray, sides: Sequence[Sequence[int]], labels: Sequence[Labels]
) -> Iterator[Labels]:
    """The coordinate of each side that is a single axis, under the input's name for that axis."""
    for side, axes in zip(MATRIX_DIMS, sides, strict=True):
        if found.dims and len(axes) == 1 and found.dims[axis := axes[0]] not in MATRIX_DIMS:
            counted = Labels(side, (side,), np.arange(found.shape[axis]), {})
            own = next((x for x in labels if x.name == side), counted)
            yield own._replace(name=found.dims[axis])


def _along_sides(
    labels: Labels, groups: Mapping[str, Sequence[str]], sizes: Mapping[str, int]
) -> Labels:
    side_of = {dim: side for side, group in groups.items() for dim in group}
    dims = tuple(dict.fromkeys(side_of.get(dim, dim) for dim in labels.dims))
    parts = [groups[dim] if dim not in labels.dims or dim in side_of else [dim] for dim in dims]
    if all(len(part) == 1 for part in parts):
        return labels._replace(dims=dims)
    from xarray import Variable

    spread = Variable(labels.dims, labels.values).set_dims({x: sizes[x] for p in parts for x in p})
    shape = [math.prod(sizes[dim] for dim in part) for part in parts]
    return labels._replace(dims=dims, values=spread.values.reshape(shape))


def _encoded(name: str, variable: "Variable") -> Labels:
    from xarray import Variable, coders

    variable = variable.to_base_variable()
    if not isinstance(variable.dtype, np.dtype):  # such as intervals, or dates with a time zone
        values = variable.to_index().tz_convert(None) if variable.dtype.kind == "M" else variable
        variable = Variable(variable.dims, np.asarray(values), variable.attrs)
    variable = coders.CFTimedeltaCoder().encode(coders.CFDatetimeCoder().encode(variable))
    values = variable.values
    if values.dtype.kind not in "biufc":
        values = np.array([str(x) for x in _as_text(values)], str).reshape(values.shape)
    attributes = {k: _as_json(x) for k, x in variable.attrs.items() if k != "bounds"}
    labels = Labels(name, tuple(map(str, variable.dims)), values, attributes)
    try:
        labels.decoded()
    except ValueError:  # xarray would refuse to open a result with units such as "months since"
        attributes["original_units"] = attributes.pop("units")
    return labels


def _as_text(values: np.ndarray) -> list[Any]:
    entries = values.ravel().tolist()
    return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in entries]


def _as_json(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, dict):
        return {str(key): _as_json(x) for key, x in value.items()}
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, str | int | None) else str(value)

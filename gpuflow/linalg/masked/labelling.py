"""The labels of a product of DataArrays. Operands are paired by position, as NumPy pairs them."""

from collections.abc import Sequence
from typing import Any

from gpuflow.linalg.containers import free_name, is_data_array


def _paired_dims(a: Any, b: Any, transpose_b: bool) -> list[tuple[Any, Any]]:
    leading = zip(reversed(a.dims[:-2]), reversed(b.dims[:-2]), strict=False)
    return [(a.dims[-1], b.dims[-1 if transpose_b else -2]), *leading]


def require_aligned(a: Any, b: Any, transpose_b: bool, names: Sequence[str] = "ab") -> None:
    if not (is_data_array(a) and is_data_array(b)):
        return
    for of_a, of_b in _paired_dims(a, b, transpose_b):
        if of_a != of_b and (of_a in b.dims[:-2] or of_b in a.dims[:-2]):
            raise ValueError(
                f"{names[0]} has the dimensions {a.dims} and {names[1]} has {b.dims}, but they are "
                "paired by position; transpose one"
            )
        is_comparable = of_a == of_b and a.sizes[of_a] == b.sizes[of_b]
        is_comparable &= of_a in a.indexes and of_b in b.indexes
        if is_comparable and not a.indexes[of_a].equals(b.indexes[of_b]):
            raise ValueError(f"the coordinate '{of_a}' differs between {names[0]} and {names[1]}")


def labelled_product(product: Any, a: Any, b: Any, transpose_b: bool) -> Any:
    """With a's rows and b's columns, if either is a DataArray. A name that is taken gains a _."""
    sides = (a, -2, -2), (b, -2 if transpose_b else -1, -1)
    labelled = [side for side in sides if is_data_array(side[0])]
    if not labelled:
        return product
    dims: dict[int, Any] = {}  # by their places, counted from the end
    coordinates: dict[Any, Any] = {}
    for operand, own_axis, axis in labelled:
        places = {k: k for k in range(-operand.ndim, -2)} | {own_axis: axis}
        renamed = {}
        for own, place in places.items():
            if operand.shape[own] == product.shape[place] and place not in dims:
                name = operand.dims[own]
                renamed[name] = dims[place] = free_name(name, {*dims.values(), *coordinates})
        for name, values in operand.coords.items():
            is_free = name in renamed or name not in {*coordinates, *dims.values()}
            if is_free and set(values.dims) <= renamed.keys():
                own_dims = [renamed[dim] for dim in values.dims]
                coordinates[renamed.get(name, name)] = own_dims, values.values, values.attrs
    defaults = {-2: "row", -1: "column"}
    names = [
        dims.get(k) or free_name(defaults.get(k, f"batch_{k + product.ndim}"), set(dims.values()))
        for k in range(-product.ndim, 0)
    ]
    return labelled[0][0].__class__(product, coordinates, names, "product")

"""Drawing one matrix of an attention, or of a masked product beside its mask."""

import math
from typing import Any

import numpy as np
import xarray
from matplotlib.colors import CenteredNorm, PowerNorm
from matplotlib.figure import Figure

from gpuflow.report.pictures import MOST_ALONG_A_MAP, note_left_out
from gpuflow.report.selection import View


def product_and_mask(figure: Figure, view: View, name: str) -> None:
    array, status = view.data[name], view.data.status
    shape = (array.attrs["rows"], array.attrs["columns"]) if name == "blocks" else array.shape
    strides = [math.ceil(size / MOST_ALONG_A_MAP) for size in shape]
    row, column = np.mgrid[: shape[0] : strides[0], : shape[1] : strides[1]]
    values = _at(array.where(status == 1), array, row, column)
    kept = _at(array.coords.get("mask", xarray.ones_like(array, bool)), array, row, column)
    label = "attention" if name == "attention" else "product"
    if np.iscomplexobj(values):
        values, label = abs(values), "modulus of the product"
    left, *others = figure.subplots(1, 1 + ("mask" in array.coords), sharey=True, squeeze=False)[0]
    place: dict[str, Any] = {
        "extent": (-0.5, shape[1] - 0.5, shape[0] - 0.5, -0.5),
        "aspect": "auto",
        "interpolation": "nearest",
    }
    # Weights after a softmax span decades.
    colours: dict[str, Any] = {"cmap": "viridis", "norm": PowerNorm(0.4)}
    if (values < 0).any():
        colours = {"cmap": "BrBG", "norm": CenteredNorm()}
    shown = np.where(kept, values.astype(float), math.nan)
    figure.colorbar(left.imshow(shown, **place, **colours), label=label)
    left.set(xlabel="column", ylabel="row", title="result")
    for right in others:
        figure.set_size_inches(10, 4.6)
        right.imshow(kept, cmap="Greys", vmin=0, vmax=1.4, **place)
        right.set(xlabel="column", title="mask: kept entries are dark")
    note_left_out(figure, status > 1, status == 0)


def _at(
    array: xarray.DataArray, held: xarray.DataArray, row: np.ndarray, column: np.ndarray
) -> Any:
    """Those entries of an array that is laid out like `held`."""
    if "block" not in held.dims:
        return array.isel(row=row[:, 0], column=column[0]).values
    if not held.size:
        return np.zeros(row.shape, array.dtype)
    side, width = held.sizes["row"], held.attrs["columns"]
    keys = held.block_row.values * width + held.block_column.values  # rising
    wanted = row // side * width + column // side
    slot = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[slot] == wanted, array.values[slot, row % side, column % side], 0)

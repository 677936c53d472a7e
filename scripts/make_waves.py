"""Writes data/waves.zarr: synthetic records of two travelling waves under growing noise."""

from pathlib import Path

import numpy as np
import xarray

noise = xarray.DataArray([0.01, 0.02, 0.05, 0.1, 0.2, 0.5], dims="noise")
time = xarray.DataArray(np.arange(48) / 48, dims="time")
x = xarray.DataArray(np.arange(32) / 32, dims="x")
waves = np.cos(2 * np.pi * (2 * x - 3 * time)) + 0.4 * np.cos(2 * np.pi * (5 * x + 7 * time))
draws = xarray.DataArray(
    np.random.default_rng(0).standard_normal((6, 48, 32)), dims=("noise", "time", "x")
)
height = (noise * draws + waves).astype(np.float32)
xarray.Dataset({"height": height}, {"noise": noise, "time": time, "x": x}).to_zarr(
    Path(__file__).parents[1] / "data/waves.zarr", mode="w", consolidated=False
)

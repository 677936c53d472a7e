"""A measurement needs only its class and an entry in the table, whatever its type and dimensions."""

import numpy as np
import pytest
import xarray as xr

import gpuflow
from gpuflow import measure
from gpuflow.measure.measurement import Measurement
from gpuflow.outputs import Output, per_level


class Ranks(Measurement):
    """Each level's place in the spectrum, and the spacings between all pairs of levels."""

    name = "ranks"

    @classmethod
    def names(cls, workflow):
        return ["rank", "spacing"]

    def outputs(self):
        n = self.problem.system.size
        sizes = {"level": n, "unit": 2, "other_level": n}
        spacing = Output("spacing", sizes, "float64", "", level_dims=("level", "other_level"))
        return [per_level("rank", {"level": n}, "int32", ""), spacing]

    def compute(self, spectrum, flags):
        energies, xp = spectrum.quasienergy, spectrum.points.backend.xp
        spacing = energies[:, :, None, None] - energies[:, None, None, :]
        return {"rank": energies.argsort(axis=1), "spacing": spacing * xp.asarray([[1], [2]])}


@pytest.mark.parametrize("output", [None, "ranks.zarr"])
def test_integers_and_two_level_dimensions_are_tracked(monkeypatch, backend, output):
    monkeypatch.setattr(measure, "MEASUREMENTS", (*measure.MEASUREMENTS, Ranks))
    workflow = {
        "workflow": "floquet",
        "parameters": {"omega": 1},
        "sweep": {"A": np.linspace(0, 3, 31)},
        "hamiltonian": "(0.2 + A)*jz(1) + 0.07*jz(1)^2 + 1e-9/(A - 1)*cos(t)*jx(1)",
        "track": "A",
        "chunks": {"A": 4},
    }
    result = gpuflow.sweep(workflow, output=output, backend=backend, cluster="direct", quiet=True)
    assert result["rank"].dtype == np.int32
    assert (result["rank"].sel(A=1) == -1).all()
    assert result.spacing.sel(A=1).isnull().all()
    good = result.drop_sel(A=1).compute()
    assert (good.status == 1).all()
    assert len(np.unique(good["rank"], axis=0)) > 2  # the levels do cross
    np.testing.assert_array_equal(good["rank"], good.quasienergy.values.argsort().argsort())
    spacing = good.quasienergy - good.quasienergy.rename(level="other_level")
    xr.testing.assert_allclose(good.spacing.isel(unit=1), 2 * spacing)

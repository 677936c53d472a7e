"""`harmonics`: X[k, a, b] = (1/T) ∫ exp(-ikωt) ⟨Φ_a(t)|O|Φ_b(t)⟩ dt for named operators O."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from gpuflow import limits
from gpuflow.backends.base import Array
from gpuflow.expr.points import Points
from gpuflow.floquet.spectrum import Spectrum
from gpuflow.keys import Model, NamedExpressions
from gpuflow.measure.flags import Flags
from gpuflow.measure.measurement import Picture, Problem, WorkflowValues
from gpuflow.measure.sidebands import Samples, Sidebands
from gpuflow.outputs import Coordinate, Output


class HarmonicsKeys(Model):
    harmonics: NamedExpressions
    """Named operators, whose Fourier components between all pairs of modes are wanted."""
    sidebands: Annotated[int, Field(ge=0, le=limits.SIDEBANDS)] = 5
    """The harmonics run from -sidebands to sidebands."""


class Harmonics(Sidebands):
    name = "harmonics"
    Keys = HarmonicsKeys
    picture = Picture(rank=7, least_axes=1, default_entry=(("harmonic", 0), ("other_level", 1)))
    failure = "the harmonics did not converge"

    def __init__(self, problem: Problem, given: WorkflowValues) -> None:
        self._most: int = given.settings.sidebands
        self._names = {f"<harmonics {name}>": name for name in given.settings.harmonics}
        operators = {key: given.operator(self.name, name) for key, name in self._names.items()}
        super().__init__(problem, given, operators, self._most)
        self.identity["sidebands"] = str(self._most)
        numbers = partial(np.add, -self._most)
        self.coordinates.append(Coordinate("harmonic", ("harmonic",), "int64", numbers))

    def outputs(self) -> list[Output]:
        levels = ("level", "other_level")
        sizes = {"harmonic": 2 * self._most + 1, **dict.fromkeys(levels, self.problem.system.size)}
        return [
            Output(x, sizes, "complex128", f"{x}, harmonics", level_dims=levels)
            for x in self._names.values()
        ]

    def sizes(self, points: Points, found: Mapping[str, Array]) -> dict[str, Array]:
        return {self._names[key]: size for key, size in self.readout.sizes(points).items()}

    def compute(self, spectrum: Spectrum, flags: Flags) -> dict[str, Array]:
        xp, count = spectrum.points.backend.xp, len(spectrum.points)
        found = {x.name: xp.full((count, *x.shape), math.nan, complex) for x in self.outputs()}
        self._sample(spectrum, flags, spectrum.phased_modes, partial(self._measure, found))
        return found

    def _measure(self, found: dict[str, Array], samples: Samples) -> Array:
        rows, sampling, elements, phases, noise = samples
        is_resolved = rows >= 0
        for key, name in self._names.items():
            harmonics, is_within = sampling.harmonics(elements[key], phases, self._most, noise[key])
            found[name][rows], is_resolved = harmonics.swapaxes(1, 2), is_resolved & is_within
        return is_resolved

"""Everything that is derived from the modes, at a batch of points and on the device."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpuflow.backends.base import Array, ArrayModule, Backend
from gpuflow.backends.stacks import dagger, with_fixed_phases
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points
from gpuflow.floquet.averages import period_averages
from gpuflow.floquet.results.micromotion import states_at
from gpuflow.floquet.results.quantities import (
    Expectation,
    Observable,
    Quantity,
    Transitions,
    doubtful_sizes,
    embedded,
)
from gpuflow.floquet.spectrum import Spectrum, zone_gaps
from gpuflow.floquet.system import System


@dataclass(frozen=True)
class Wanted:
    save: frozenset[str]
    expect: Mapping[str, Operator]
    average: Mapping[str, Operator]
    times: int

    @property
    def needs_paths(self) -> bool:
        in_time = {"micromotion", "average_energy", "transition_probability"}
        return bool(self.average or self.save & in_time)

    @property
    def needs_modes(self) -> bool:
        return bool(self.needs_paths or self.expect or "modes" in self.save)


class Measurer:
    """Built once on each worker."""

    def __init__(self, system: System, wanted: Wanted, tolerance: float, backend: Backend) -> None:
        self._system, self._wanted, self._tolerance = system, wanted, tolerance
        self._expect, self._average = (
            {name: Observable(operator, backend) for name, operator in named.items()}
            for named in (wanted.expect, wanted.average)
        )
        energies = system.segments if "average_energy" in wanted.save else ()
        self._energies = [Observable(segment.hamiltonian, backend) for segment in energies]
        self._embedding = system.embedding_on(backend)

    def doubtful_sizes(self, points: Points) -> dict[str, Array]:
        period = points.value(self._system.period)
        return doubtful_sizes(self._expect, self._average, period, points)

    def measure(self, spectrum: Spectrum, points: Points) -> tuple[dict[str, Array], Array]:
        """The results by name, in the spectrum's order of levels, and where they have converged."""
        xp, save, modes = points.backend.xp, self._wanted.save, spectrum.modes
        period = points.value(self._system.period)
        found, converged = {}, xp.ones(len(points), bool)
        for name, observable in self._expect.items():
            found[name] = Expectation(observable, points)(modes, 0 * period, xp.arange(len(points)))
        if self._average or save & {"average_energy", "transition_probability"}:
            averages, converged = self._averages(spectrum, period, points)
            found |= averages
        if "gap_ratio" in save:
            found["gap_ratio"] = gap_ratios(
                spectrum.quasienergy, points.value(self._system.omega), xp
            ).mean(axis=1)
        if "propagator" in save:
            found["propagator"] = spectrum.propagator
            if self._embedding is not None:
                found["propagator"] = (
                    self._embedding @ spectrum.propagator @ dagger(self._embedding)
                )
        if save & {"modes", "micromotion"}:  # nothing else depends on the modes' phases
            modes = with_fixed_phases(embedded(modes, self._embedding, xp), xp)
        if "modes" in save:
            found["modes"] = modes
        if "micromotion" in save:
            modes = modes if self._embedding is None else dagger(self._embedding) @ modes
            times = period[:, None] * (xp.arange(self._wanted.times) / self._wanted.times)
            is_wanted = spectrum.error <= self._tolerance
            states, settled = states_at(
                spectrum.paths, modes, times, is_wanted, self._tolerance, points
            )
            converged &= settled
            states *= xp.exp(1j * times[:, :, None, None] * spectrum.quasienergy[:, None, None, :])
            found["micromotion"] = embedded(states, self._embedding, xp)
        return found, converged

    def _averages(
        self, spectrum: Spectrum, period: Array, points: Points
    ) -> tuple[dict[str, Array], Array]:
        always: dict[str, Quantity] = {n: Expectation(o, points) for n, o in self._average.items()}
        if "transition_probability" in self._wanted.save:
            phases = spectrum.quasienergy * period[:, None]
            always["transition_probability"] = Transitions(
                spectrum.modes, phases, spectrum.error, self._embedding, points.backend
            )
        each = []
        for number, path in enumerate(spectrum.paths):
            each.append({} if path.segment.is_kick else dict(always))
            if self._energies:
                each[-1]["average_energy"] = Expectation(self._energies[number], points)
        return period_averages(
            spectrum.paths, each, spectrum.modes, period, self._tolerance, points
        )


def gap_ratios(ascending: Array, omega: Array, xp: ArrayModule) -> Array:
    """min/max of each pair of neighbouring gaps, all the way round the zone; 0/0 is 0."""
    gaps = zone_gaps(ascending, omega, xp)
    following = xp.roll(gaps, 1, axis=-1)
    return xp.minimum(gaps, following) / xp.maximum(xp.maximum(gaps, following), 1e-300)

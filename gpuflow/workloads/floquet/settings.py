"""The keys of a Floquet workflow."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from gpuflow.errors import Key
from gpuflow.inputs.settings import one_or_list
from gpuflow.keys import Expression, Model
from gpuflow.measure import requested
from gpuflow.measure.measurement import Kind, Measurement
from gpuflow.workloads.common.measuring import expressions_of, keys_for, saved_in
from gpuflow.workloads.driven.settings import DrivenSettings

KINDS: tuple[Kind, ...] = ("hamiltonian", "generator", "collapse")
Saved: Any = Literal[*saved_in(*KINDS)]
_MeasurementKeys: Any = keys_for(*KINDS)


class NearestSettings(Model):
    count: Expression
    """The number of levels."""
    to: Expression = 0
    """A quasienergy. Distances from it go round the zone."""


class FloquetSettings(_MeasurementKeys, DrivenSettings):  # type: ignore[misc]
    """The spectrum of a periodically driven system. Give hamiltonian, steps or generator."""

    systems: ClassVar[tuple[str, ...]] = ("hamiltonian", "steps", "generator")

    workflow: Literal["floquet"]
    generator: Expression = None
    """Any periodic A(t) in x' = A(t) x."""
    states: Expression = None
    """Product states, by the level of each factor. Only the levels that match them are kept."""
    nearest: NearestSettings | None = None
    """Find only the levels nearest to a quasienergy. A large system then needs no matrix."""
    tolerance: Expression = 1e-8
    """Bound on each eigenphase's error; with generator or collapse, on the map's relative error."""
    method: Literal["propagator", "sambe"] = "propagator"
    """sambe uses the Floquet matrix in frequency space."""
    track: str | None = None
    """An axis along which levels follow their modes."""
    save: Annotated[list[Saved], *one_or_list(Saved)] = Field(default_factory=list)
    """Optional outputs."""

    times: Expression = 32
    """How many evenly spaced times micromotion holds."""

    def requested(self) -> list[type[Measurement[Any]]]:
        return requested(dict(self), *KINDS)

    def deciding_keys(self) -> list[Key]:
        """`times` counts only with micromotion, which adds it."""
        return [key for key in super().deciding_keys() if key != ("times",)]

    def expressions(self) -> dict[Key, Any]:
        found: dict[Key, Any] = super().expressions()
        found |= {} if self.states is None else {("states",): self.states}
        found |= {("nearest", key): x for key, x in self.nearest or ()}
        return found | expressions_of(self, *KINDS)

    def plain_identity(self) -> dict[str, str]:
        found: dict[str, str] = {"save": ", ".join(sorted(set(self.save)))}
        found |= {} if self.method == "propagator" else {"method": self.method}
        found |= super().plain_identity()
        return found | ({} if self.track is None else {"track": self.track})

"""The keys of a Floquet workflow."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from gpuflow.errors import Key
from gpuflow.floquet.results import RESULTS
from gpuflow.floquet.results.base import Result
from gpuflow.inputs.settings import one_or_list
from gpuflow.keys import Expression, Model
from gpuflow.workloads.driven.settings import DrivenSettings

Saved: Any = Literal[*(result.name for result in RESULTS if result.is_saved)]
_ResultKeys: Any = type("ResultKeys", tuple(x.Keys for x in reversed(RESULTS) if x.Keys), {})


class NearestSettings(Model):
    count: Expression
    """The number of levels."""
    to: Expression = 0
    """A quasienergy. Distances from it go round the zone."""


class FloquetSettings(_ResultKeys, DrivenSettings):  # type: ignore[misc]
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

    def results(self) -> list[type[Result]]:
        """Those that it asks for."""
        return [result for result in RESULTS if result.names(dict(self))]

    def expressions(self) -> dict[Key, Any]:
        found: dict[Key, Any] = super().expressions()
        found |= {} if self.states is None else {("states",): self.states}
        found |= {("nearest", key): x for key, x in self.nearest or ()}
        for result in self.results():
            found |= result.expressions(self)
        return found

    def plain_identity(self) -> dict[str, str]:
        found: dict[str, str] = {"save": ", ".join(sorted(set(self.save)))}
        found |= {} if self.method == "propagator" else {"method": self.method}
        found |= super().plain_identity()
        return found | ({} if self.track is None else {"track": self.track})

"""The keys of a Floquet workflow."""

from typing import Annotated, Any, Literal

from pydantic import Field

from gpuflow.floquet.results import RESULTS
from gpuflow.floquet.results.base import Result
from gpuflow.inputs.settings import SweepSettings, one_or_list
from gpuflow.keys import Expression, Model

Saved: Any = Literal[*(result.name for result in RESULTS if result.is_saved)]
_ResultKeys: Any = type("ResultKeys", tuple(x.Keys for x in reversed(RESULTS) if x.Keys), {})


class Step(Model):
    """Either a Hamiltonian that acts for a duration, or a kick."""

    hamiltonian: Expression = None
    """It may use t, which counts from the start of the period."""
    duration: Expression = None
    kick: Expression = None
    """A Hermitian K; the step applies exp(-iK)."""


class Symmetry(Model):
    operator: Expression
    """A constant operator that commutes with the Hamiltonian."""
    value: Expression
    """One of its eigenvalues."""


class FloquetSettings(_ResultKeys, SweepSettings):  # type: ignore[misc]
    """The spectrum of a periodically driven system. Give hamiltonian, steps or generator."""

    workflow: Literal["floquet"]
    hamiltonian: Expression = None
    """Hermitian H(t), periodic in T. Define omega or T as a parameter or an axis."""
    steps: list[Step] | None = None
    """The parts of one period, in time order."""
    generator: Expression = None
    """Any periodic A(t) in x' = A(t) x."""
    collapse: list[Expression] | None = None
    """Lindblad operators, rates included."""
    repeat: bool = False
    """Read H on [0, T) and repeat it, whatever its ends."""
    dims: Expression = None
    """The sizes of the tensor factors. Default: those of H's lattice terms or Qobjs."""
    states: Expression = None
    """Product states, by the level of each factor. Only the levels that match them are kept."""
    tolerance: Expression = 1e-8
    """Bound on each eigenphase's error; with generator or collapse, on the map's relative error."""
    method: Literal["propagator", "sambe"] = "propagator"
    """sambe uses the Floquet matrix in frequency space."""
    track: str | None = None
    """An axis along which levels follow their modes."""
    sector: list[Symmetry] | None = None
    """Solve only in this joint eigenspace of symmetries."""
    save: Annotated[list[Saved], *one_or_list(Saved)] = Field(default_factory=list)
    """Optional outputs."""
    interpolate: bool = True
    """Step only some points and interpolate the others, wherever that is cheaper."""

    def recorded(self) -> dict[str, Any]:
        """Interpolation changes no result by more than its error, so it is no part of a run."""
        return {key: x for key, x in super().recorded().items() if key != "interpolate"}

    def results(self) -> list[type[Result]]:
        """Those that it asks for."""
        return [result for result in RESULTS if result.names(dict(self))]

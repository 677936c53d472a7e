"""The keys that describe a periodically driven system."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, WithJsonSchema

from gpuflow.errors import Key
from gpuflow.inputs.settings import Convergence, MappingOr, SweepSettings
from gpuflow.keys import Expression, Model
from gpuflow.workloads.common.sectors import Symmetry, symmetry_expressions

PERIOD: Key = ("T",)
DURATION: Key = ("duration",)
ListOrItsExpression = Annotated[
    list[Expression],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    WithJsonSchema({"type": ["string", "array"]}),
]


class Step(Model):
    """Either a Hamiltonian that acts for a duration, or a kick."""

    hamiltonian: Expression = None
    """It may use t, which counts from the start of the period."""
    duration: Expression = None
    kick: Expression = None
    """A Hermitian K; the step applies exp(-iK)."""


class SystemSettings(SweepSettings):
    systems: ClassVar[tuple[str, ...]] = ("hamiltonian", "steps")  # one of these keys is needed

    hamiltonian: Expression = None
    """Hermitian H(t), periodic in T. Define omega or T as a parameter or an axis."""
    steps: list[Step] | None = None
    """The parts of one period, in time order."""
    collapse: ListOrItsExpression | None = None
    """Lindblad operators, rates included. An entry, or the whole, may give a list of them."""
    repeat: bool = False
    """Read H and collapse on [0, T) and repeat that. Otherwise they must be periodic."""
    dims: Expression = None
    """The sizes of the tensor factors. Default: those of H's lattice terms or Qobjs."""
    tolerance: Expression
    converge: MappingOr[Convergence, Literal[False]] | None = None
    """{up_to, within} raises truncations. false says that the model is finite on purpose."""

    @property
    def period_key(self) -> Key:
        """What gives the time that the system's segments fill."""
        return PERIOD

    @property
    def symmetry_count(self) -> int:
        return 0

    def expressions(self) -> dict[Key, Any]:
        """Those under keys other than the named ones."""
        plain = ((key, getattr(self, key)) for key in (*self.systems, "dims") if key != "steps")
        found: dict[Key, Any] = {("tolerance",): self.tolerance}
        found |= {(key,): x for key, x in plain if x is not None}
        found |= {("collapse", i): x for i, x in enumerate(self.collapse or [])}
        for i, step in enumerate(self.steps or []):
            found |= {("steps", i, key): x for key, x in step if x is not None}
        return found

    def deciding_keys(self) -> list[Key]:
        """Those whose expressions enter the run's identity. `dims` does only if it is used."""
        return [self.period_key, *(key for key in self.expressions() if key != ("dims",))]

    def plain_identity(self) -> dict[str, str]:
        """A key at its default is left out, so that adding one strands no store."""
        found = {"repeat": "true"} if self.repeat and self.steps is None else {}
        found |= {"converge": "false"} if self.converge is False else {}
        return found | ({"collapse": ""} if self.collapse == [] else {})


class DrivenSettings(SystemSettings):
    """For a workload that may be closed, and looks inside the period."""

    sector: list[Symmetry] | None = None
    """Solve only in this joint eigenspace of symmetries."""
    times: Expression = None
    """So many evenly spaced times in each stored period. Default: only its start."""
    interpolate: bool = True
    """Step only some points and interpolate the others, wherever that is cheaper."""

    @property
    def symmetry_count(self) -> int:
        return len(self.sector or [])

    def recorded(self) -> dict[str, Any]:
        """Interpolation changes no result by more than its error, so it is no part of a run."""
        return {key: x for key, x in super().recorded().items() if key != "interpolate"}

    def expressions(self) -> dict[Key, Any]:
        times: dict[Key, Any] = {} if self.times is None else {("times",): self.times}
        return super().expressions() | times | symmetry_expressions(self.sector)

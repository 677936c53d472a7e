"""The keys of an evolve workflow."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from gpuflow.errors import Key, WorkflowError
from gpuflow.inputs.settings import one_or_list
from gpuflow.keys import Expression, Model
from gpuflow.workloads.common.measuring import expressions_of, keys_for, saved_in
from gpuflow.workloads.driven.settings import DURATION, DrivenSettings

Saved: Any = Literal[*saved_in("evolve")]
_MeasurementKeys: Any = keys_for("evolve")
SITES: Key = ("initial", "sites")
GATE_TARGET, GATE_STATES = ("gate", "target"), ("gate", "states")


class GateSettings(Model):
    target: Expression
    """The unitary that is wanted, in the basis of the states."""
    states: Expression
    """Product states, by the level of each factor. They span the subspace."""


class EvolveSettings(_MeasurementKeys, DrivenSettings):  # type: ignore[misc]
    """A state carried through many periods, or for a duration. Give hamiltonian or steps."""

    workflow: Literal["evolve"]
    initial: Annotated[Any, WithJsonSchema({"type": ["string", "array", "object"]})] = None
    """A flat list; {sites: [...]}, a product state by levels; with collapse, a density matrix."""
    gate: GateSettings | None = None
    """In place of initial: store the infidelity and the leakage of this gate."""
    periods: Expression = None
    """N, to store the periods 0 to N; or a rising list of whole numbers."""
    duration: Expression = None
    """In place of periods: evolve once from t = 0 to this time. H need not be periodic."""
    times: Expression = None
    """A count of evenly spaced times in each stored period. In a duration, a count or a list."""
    save: Annotated[list[Saved], *one_or_list(Saved)] = Field(default_factory=list)
    """Optional outputs."""
    tolerance: Expression = 1e-6
    """Bound on the norm of the state's error, at every stored time."""

    @property
    def period_key(self) -> Key:
        return DURATION if self.periods is None else super().period_key

    def expressions(self) -> dict[Key, Any]:
        found: dict[Key, Any] = super().expressions() | self._time_expressions()
        measured = expressions_of(self, "evolve")
        if (self.initial is None) == (self.gate is None):
            cause = "an evolution needs either initial or gate"
            raise WorkflowError(cause, ("initial",) if self.gate is None else ("gate",))
        if self.gate is not None:
            for key in (*measured, *[("save",)] * len(self.save)):
                raise WorkflowError("this key needs one initial state, and not gate", key[:1])
            found |= {GATE_TARGET: self.gate.target, GATE_STATES: self.gate.states}
        elif not isinstance(self.initial, dict):
            found["initial",] = self.initial
        elif list(self.initial) == ["sites"]:
            found[SITES] = self.initial["sites"]
        else:
            raise WorkflowError("a product state must be {sites: [...]}", ("initial",))
        return found | measured

    def _time_expressions(self) -> dict[Key, Any]:
        if self.periods is not None and self.duration is not None:
            raise WorkflowError("give either periods or duration, but not both", DURATION)
        if self.periods is not None:
            return {("periods",): self.periods}
        if self.duration is None and self.steps is None:
            raise WorkflowError("an evolution needs either periods or duration", ("periods",))
        if self.repeat:
            raise WorkflowError("this key needs periods: a duration is run once", ("repeat",))
        return {} if self.duration is None else {DURATION: self.duration}

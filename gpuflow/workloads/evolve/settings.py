"""The keys of an evolve workflow."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from gpuflow.errors import Key, WorkflowError
from gpuflow.inputs.settings import one_or_list
from gpuflow.keys import Expression
from gpuflow.workloads.common.measuring import expressions_of, keys_for, saved_in
from gpuflow.workloads.driven.settings import DrivenSettings

Saved: Any = Literal[*saved_in("evolve")]
_MeasurementKeys: Any = keys_for("evolve")
SITES: Key = ("initial", "sites")


class EvolveSettings(_MeasurementKeys, DrivenSettings):  # type: ignore[misc]
    """A state carried through many periods. Give hamiltonian or steps."""

    workflow: Literal["evolve"]
    initial: Annotated[Any, WithJsonSchema({"type": ["string", "array", "object"]})]
    """A flat list; {sites: [...]}, a product state by levels; with collapse, a density matrix."""
    periods: Expression
    """N, to store the periods 0 to N; or a rising list of whole numbers."""
    save: Annotated[list[Saved], *one_or_list(Saved)] = Field(default_factory=list)
    """Optional outputs."""
    tolerance: Expression = 1e-6
    """Bound on the norm of the state's error, at every stored time."""

    def expressions(self) -> dict[Key, Any]:
        found: dict[Key, Any] = super().expressions() | {("periods",): self.periods}
        if not isinstance(self.initial, dict):
            found["initial",] = self.initial
        elif list(self.initial) == ["sites"]:
            found[SITES] = self.initial["sites"]
        else:
            raise WorkflowError("a product state must be {sites: [...]}", ("initial",))
        return found | expressions_of(self, "evolve")

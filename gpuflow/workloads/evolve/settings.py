"""The keys of an evolve workflow."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from gpuflow.errors import Key, WorkflowError
from gpuflow.inputs.settings import one_or_list
from gpuflow.keys import Expression, NamedExpressions
from gpuflow.workloads.driven.settings import DrivenSettings

Saved = Literal["state"]
SITES: Key = ("initial", "sites")


class EvolveSettings(DrivenSettings):
    """A state carried through many periods. Give hamiltonian or steps."""

    workflow: Literal["evolve"]
    initial: Annotated[Any, WithJsonSchema({"type": ["string", "array", "object"]})]
    """A flat list; {sites: [...]}, a product state by levels; with collapse, a density matrix."""
    periods: Expression
    """N, to store the periods 0 to N; or a rising list of whole numbers."""
    times: Expression = None
    """So many evenly spaced times in each stored period. Default: only its start."""
    expect: NamedExpressions
    """Named operators, to be measured at each stored time. They may use t."""
    entanglement: NamedExpressions
    """Named lists of tensor factors, whose entropy is to be measured at each stored time."""
    save: Annotated[list[Saved], *one_or_list(Saved)] = Field(default_factory=list)
    """Optional outputs."""
    tolerance: Expression = 1e-6
    """Bound on the norm of the state's error, at every stored time."""

    def expressions(self) -> dict[Key, Any]:
        found = super().expressions() | {("periods",): self.periods}
        if not isinstance(self.initial, dict):
            found["initial",] = self.initial
        elif list(self.initial) == ["sites"]:
            found[SITES] = self.initial["sites"]
        else:
            raise WorkflowError("a product state must be {sites: [...]}", ("initial",))
        found |= {} if self.times is None else {("times",): self.times}
        for key in ("expect", "entanglement"):
            found |= {(key, name): x for name, x in getattr(self, key).items()}
        return found

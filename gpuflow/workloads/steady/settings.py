"""The keys of a steady workflow."""

from typing import Annotated, Any, Literal

from pydantic import Field

from gpuflow.errors import Key, WorkflowError
from gpuflow.inputs.settings import AxisSettings, one_or_list
from gpuflow.keys import Expression
from gpuflow.workloads.common.measuring import expressions_of, keys_for, saved_in
from gpuflow.workloads.driven.settings import ListOrItsExpression, SystemSettings

Saved: Any = Literal[*saved_in("steady")]
_MeasurementKeys: Any = keys_for("steady")


class SteadySettings(_MeasurementKeys, SystemSettings):  # type: ignore[misc]
    """The state that an open system settles in. Give hamiltonian or steps."""

    workflow: Literal["steady"]
    collapse: ListOrItsExpression
    """Lindblad operators, rates included. An entry, or the whole, may give a list of them."""
    delays: AxisSettings | None = None
    """Those of correlation, written as an axis is."""
    frequencies: AxisSettings | None = None
    """Those of emission, written as an axis is."""
    save: Annotated[list[Saved], *one_or_list(Saved)] = Field(default_factory=list)
    """Optional outputs."""
    tolerance: Expression = 1e-8
    """Bound on the Frobenius norm of the state's error."""

    def expressions(self) -> dict[Key, Any]:
        for axis, user in (("delays", "correlation"), ("frequencies", "emission")):
            if getattr(self, axis) is not None and not getattr(self, user):
                raise WorkflowError(f"this key has no meaning without {user}", (axis,))
        return super().expressions() | expressions_of(self, "steady")

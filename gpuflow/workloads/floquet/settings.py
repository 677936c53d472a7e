"""The keys of a Floquet workflow."""

from typing import Annotated, Literal

from pydantic import Field

from gpuflow.spec.settings import Expression, Model, SweepSettings, one_or_list

Saved = Literal["modes", "propagator"]


class Step(Model):
    """Either a Hamiltonian that acts for a duration, or a kick."""

    hamiltonian: Expression = None
    """It may use t, which counts from the start of the period."""
    duration: Expression = None
    kick: Expression = None
    """A Hermitian K; the step applies exp(-iK)."""


class FloquetSettings(SweepSettings):
    """Quasienergies and modes of a periodically driven system. Give hamiltonian or steps."""

    workflow: Literal["floquet"]
    hamiltonian: Expression = None
    """Hermitian H(t), periodic in T. Define omega or T as a parameter or an axis."""
    steps: list[Step] | None = None
    """The parts of one period, in time order."""
    tolerance: Expression = 1e-8
    """Bound on the error of each eigenphase: T times the quasienergy's error."""
    method: Literal["propagator"] = "propagator"
    save: Annotated[list[Saved], *one_or_list(Saved)] = Field(default_factory=list)
    """Optional outputs."""

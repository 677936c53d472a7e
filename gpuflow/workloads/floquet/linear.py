"""From a workflow with `generator` or `collapse` to its outputs, and what it cannot have."""

from gpuflow.errors import WorkflowError
from gpuflow.measure.measurement import Kind, Problem
from gpuflow.outputs import Output, error_output, per_level
from gpuflow.workloads.floquet.settings import FloquetSettings

# Why a key has no meaning: with `generator`, and with `collapse`.
_NO_MODES = (
    "it is defined for the orthonormal modes of a Hamiltonian",
    "it is defined for the modes of a Hamiltonian, and an open system has a steady state instead",
)
_REASONS = {
    "collapse": ("damping is a part of the generator",) * 2,
    "method": ("its Floquet matrix must be Hermitian",) * 2,
    "sector": ("only a Hamiltonian is checked to keep a sector",) * 2,
    "nearest": ("its filter needs a unitary map",) * 2,
    "baths": (_NO_MODES[0], "they are two models of damping, and baths need the undamped modes"),
}


def refuse_unsupported(settings: FloquetSettings, equation: Kind) -> None:
    unsupported = {
        "collapse": settings.generator is not None and settings.collapse is not None,
        "track": settings.track is not None,
        "states": settings.states is not None,
        "nearest": settings.nearest is not None,
        "sector": bool(settings.sector),
        "method": settings.method != "propagator",
    }
    others = [result for result in settings.requested() if equation not in result.kinds]
    unsupported |= {result.name: True for result in others if not result.is_saved}
    for key, is_given in unsupported.items():
        if is_given:
            what = "sambe" if key == "method" else "this key"
            reason = _REASONS.get(key, _NO_MODES)[equation == "collapse"]
            raise WorkflowError(f"{what} cannot be used with {equation}: {reason}", (key,))
    if others:
        name = min(result.name for result in others)
        raise WorkflowError(
            f"{name} cannot be saved with {equation}: {_NO_MODES[equation == 'collapse']}",
            ("save",),
        )


def own_outputs(levels: int, problem: Problem) -> list[Output]:
    outputs = [
        per_level("multiplier", {"level": levels}, "complex128", "Floquet multiplier"),
        per_level("exponent", {"level": levels}, "complex128", "Floquet exponent"),
        error_output("estimated relative error of the one-period map"),
    ]
    if problem.kind == "collapse":
        square = dict.fromkeys(("row", "column"), problem.system.size)
        outputs.append(Output("steady_state", square, "complex128", "steady state at t = 0"))
    return outputs

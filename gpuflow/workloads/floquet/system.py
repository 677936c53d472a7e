"""From a workflow's expressions to a driven system."""

import math
from typing import Any, NamedTuple

from gpuflow.errors import Key, WorkflowError, blame, dotted
from gpuflow.expr import real
from gpuflow.expr.language.syntax import Syntax, parse
from gpuflow.expr.language.values import as_operator, as_real, as_scalar
from gpuflow.expr.matrices import Varying
from gpuflow.expr.operators import Operator
from gpuflow.expr.real import ONE, ZERO, Real
from gpuflow.expr.scalar import Scalar
from gpuflow.floquet.sector import within
from gpuflow.floquet.sidebands.bath import NU
from gpuflow.floquet.system import Segment, System
from gpuflow.inputs.document import Document
from gpuflow.inputs.files import Files
from gpuflow.inputs.names import Definition, Namespace, summed_terms, to_syntax, written_definitions
from gpuflow.operators.sectors import eigenspace
from gpuflow.workloads.common.swept import name_of, operator_at
from gpuflow.workloads.floquet.settings import FloquetSettings

_SYSTEMS = ("hamiltonian", "steps", "generator")
_ALWAYS_USED = {(section, name) for section in ("parameters", "sweep") for name in ("T", "omega")}
_TAU = real.constant(math.tau)


class SegmentKeys(NamedTuple):
    """Where a segment is written."""

    operator: Key
    duration: Key | None  # None for a kick


def parts_of(settings: FloquetSettings) -> list[SegmentKeys]:
    given = [key for key in _SYSTEMS if getattr(settings, key) is not None]
    if len(given) != 1:
        cause = "a floquet workflow needs one of hamiltonian, steps and generator"
        raise WorkflowError(cause, tuple(given[1:2]))
    if settings.steps is None:
        return [SegmentKeys((given[0],), ("T",))]
    if not settings.steps:
        raise WorkflowError("at least one step is needed", ("steps",))
    parts = []
    for i, step in enumerate(settings.steps):
        given = [name for name, value in step if value is not None]
        if given == ["kick"]:
            parts.append(SegmentKeys(("steps", i, "kick"), None))
        elif given == ["hamiltonian", "duration"]:
            parts.append(SegmentKeys(("steps", i, "hamiltonian"), ("steps", i, "duration")))
        else:
            raise WorkflowError(
                "a step must be {hamiltonian, duration} or {kick}, but has "
                + (" and ".join(given) or "no keys"),
                ("steps", i),
            )
    return parts


def expressions(settings: FloquetSettings) -> dict[Key, Any]:
    """Those under keys other than the named ones."""
    found: dict[Key, Any] = {("tolerance",): settings.tolerance}
    for key in ("hamiltonian", "generator", "dims", "states"):
        if (expression := getattr(settings, key)) is not None:
            found[key,] = expression
    found |= {("collapse", i): x for i, x in enumerate(settings.collapse or [])}
    for i, step in enumerate(settings.steps or []):
        found |= {("steps", i, key): x for key, x in step if x is not None}
    for i, symmetry in enumerate(settings.sector or []):
        found |= {("sector", i, key): x for key, x in symmetry}
    for result in settings.results():
        found |= result.expressions(settings)
    return found


def namespace(settings: FloquetSettings, parts: list[SegmentKeys], document: Document) -> Namespace:
    """With `baths`, any definition may use nu, on the way to a spectrum."""
    found = _definitions(settings, parts)
    variables = {NU.name: Scalar(real.along(NU))} if settings.baths else {}
    for variable in variables.keys() & found.keys():
        raise WorkflowError(
            "with baths, nu is the frequency in a spectrum; rename it", found[variable].key
        )
    names = Namespace(settings, found, Files(document.folder), variables)
    names.refuse_unused(document.added - _ALWAYS_USED)
    for name, (key, _) in found.items() if variables else ():
        is_free = key[0] in ("parameters", "operators") and name not in ("T", "omega")
        if not is_free and key[::2] != ("baths", "spectrum") and names.uses(name, NU.name):
            raise WorkflowError("only a bath's spectrum can depend on nu", key)
    return names


def _definitions(settings: FloquetSettings, parts: list[SegmentKeys]) -> dict[str, Definition]:
    """The written names, the expressions under the other keys, and T and omega if they follow."""
    found = written_definitions(settings)
    for key, expression in expressions(settings).items():
        tree = to_syntax(expression, *key)
        if key[0] in ("generator", "collapse") or key[::2] in [
            ("hamiltonian",),
            ("steps", "hamiltonian"),
        ]:
            tree = summed_terms(tree, *key)
        found[name_of(key)] = Definition(key, tree)
    if "T" not in found and "omega" not in found:
        if settings.steps is None:
            cause = "the period is missing: define omega or T as a parameter or an axis"
            raise WorkflowError(cause, parts[0].operator)
        durations = tuple(Syntax("name", name_of(p.duration)) for p in parts if p.duration)
        total = Syntax("sum", ("+",) * len(durations), durations) if durations else parse("1")
        found["T"] = Definition(("steps",), total)
    for name, other in (("T", "omega"), ("omega", "T")):
        if name not in found:
            found[name] = Definition(found[other].key, parse(f"{math.tau!r}/{other}"))
    return found


def system_of(names: Namespace, parts: list[SegmentKeys], periodic: bool, idle: bool) -> System:
    """With `idle`, kicks alone are followed by a period in which nothing happens."""
    segments, time = [], ZERO
    for part, hamiltonian in zip(parts, _operators(names, parts), strict=True):
        if part.duration is None:
            with blame(*part.operator):
                segments.append(Segment(hamiltonian.at_time(time), time, ONE, is_kick=True))
        else:
            duration = _real(names, name_of(part.duration), "it")
            segments.append(Segment(hamiltonian, time, duration, must_be_periodic=periodic))
            time = real.add(time, duration)
    period, omega = _real(names, "T", "the period T"), _real(names, "omega", "omega")
    others = [real.divide(_TAU, omega)]
    if any(part.duration for part in parts):
        others.append(time)
    elif idle:
        segments.append(Segment(Operator(segments[0].hamiltonian.size, {}), ZERO, period))
    others = [other for other in others if other != period]
    return System(segments[0].hamiltonian.size, tuple(segments), period, omega, tuple(others))


def in_sector(system: System, names: Namespace, count: int) -> System:
    """The system within the eigenspace that the first `count` entries of `sector` name."""
    symmetries = []
    for i in range(count):
        operator = operator_at(names, system.size, "sector", i, "operator")
        with blame("sector", i, "operator"):
            if isinstance(matrix := operator.as_matrix("a symmetry"), Varying):
                raise WorkflowError("a symmetry cannot depend on an axis")
        with blame("sector", i, "value"):
            value = as_scalar(names.values[name_of(("sector", i, "value"))], "it").constant
            if value is None:
                raise WorkflowError(
                    "it cannot depend on an axis or on t, since it sets the number of levels"
                )
            symmetries.append((matrix, value))
            embedding = eigenspace(symmetries)
            if not embedding.shape[1]:
                others = " together with those before" if i > 0 else ""
                raise WorkflowError(f"no state has this eigenvalue{others}")
    return within(system, embedding) if symmetries else system


def _real(names: Namespace, name: str, what: str) -> Real:
    with blame(*names.definitions[name].key):
        return as_real(names.values[name], what)


def _operators(names: Namespace, parts: list[SegmentKeys]) -> list[Operator]:
    """A number stands for that multiple of the identity."""
    found: list[Scalar | Operator] = []
    first: tuple[Key, int] | None = None
    for key, _ in parts:
        value = names.values[name_of(key)]
        with blame(*key):
            if not isinstance(value, Scalar):
                value = as_operator(value, "it")
                first = first or (key, value.size)
                if value.size != first[1]:
                    raise WorkflowError(
                        f"it is {value.size} x {value.size}, "
                        f"but {dotted(first[0])} is {first[1]} x {first[1]}"
                    )
        found.append(value)
    identity = Operator.identity(first[1] if first else 1)
    return [identity.scaled(x) if isinstance(x, Scalar) else x for x in found]

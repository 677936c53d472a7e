"""From a workflow's expressions to a driven system."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from gpuflow import limits
from gpuflow.dynamics.density.open_system import OpenSystem
from gpuflow.dynamics.dissipative.lindblad import drift, liouvillian
from gpuflow.dynamics.periodicity import Horizon, Periodicity
from gpuflow.dynamics.sector import within
from gpuflow.dynamics.system import Segment, System
from gpuflow.dynamics.truncation import LastLevel, last_levels
from gpuflow.errors import Key, WorkflowError, blame, dotted
from gpuflow.expr import real
from gpuflow.expr.language.syntax import Syntax, parse
from gpuflow.expr.language.values import as_operator, as_real
from gpuflow.expr.operators import Operator, subsystems_of
from gpuflow.expr.real import ONE, ZERO, Real
from gpuflow.expr.scalar import Scalar
from gpuflow.inputs.document import Document
from gpuflow.inputs.files import Files
from gpuflow.inputs.names import AS_SAMPLES, Definition, Namespace, to_syntax, written_definitions
from gpuflow.workloads.common.sectors import embedding_of, symmetries_of
from gpuflow.workloads.common.swept import name_of, operators_at
from gpuflow.workloads.driven.settings import DURATION, PERIOD, SystemSettings

_ALWAYS_USED = {(section, name) for section in ("parameters", "sweep") for name in ("T", "omega")}
_TAU = real.constant(math.tau)


class SegmentKeys(NamedTuple):
    """Where a segment is written."""

    operator: Key
    duration: Key | None  # None for a kick


def parts_of(settings: SystemSettings) -> list[SegmentKeys]:
    given = [key for key in settings.systems if getattr(settings, key) is not None]
    if len(given) != 1:
        *others, last = settings.systems
        cause = f"the workflow needs one of {', '.join(others)} and {last}"
        raise WorkflowError(cause, tuple(given[1:2]))
    if settings.steps is None:
        return [SegmentKeys((given[0],), settings.period_key)]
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


def namespace(
    settings: SystemSettings,
    parts: list[SegmentKeys],
    document: Document,
    variables: Mapping[str, tuple[Scalar, str]] | None = None,
    has_period: bool = True,
) -> Namespace:
    """Any definition may use the variables, each of which comes with what it means."""
    found, variables = _definitions(settings), variables or {}
    used = set().union(*(x.tree.free_names() for x in found.values()))
    if settings.period_key == DURATION:
        found.setdefault(name_of(DURATION), _total_duration(parts))
        has_period = False
    if has_period or ((used - found.keys()) & {"T", "omega"} and found.keys() & {"T", "omega"}):
        _define_period(found, settings, parts)
    for name in variables.keys() & found.keys():
        raise WorkflowError(f"{variables[name][1]}; rename it", found[name].key)
    values = {name: value for name, (value, _) in variables.items()}
    system = [name_of(part.operator) for part in parts]
    names = Namespace(settings, found, Files(document.folder), values, system)
    names.refuse_unused(document.added - _ALWAYS_USED)
    return names


def uses_time(settings: SystemSettings) -> bool:
    """Whether it has steps, or t in anything that it needs inside a period."""
    found = _definitions(settings)
    pending = [name_of(key) for key in settings.expressions() if key[0] != "expect"]
    seen = set(pending)
    while pending:
        if (name := pending.pop()) in found:
            pending += (new := found[name].tree.free_names() - seen)
            seen |= new
    return settings.steps is not None or "t" in seen


def _definitions(settings: SystemSettings) -> dict[str, Definition]:
    """The written names, and the expressions under the other keys."""
    found = written_definitions(settings)
    for key, expression in settings.expressions().items():
        tree = to_syntax(expression, *key)
        if key[0] in ("generator", "collapse") or key[::2] in [
            ("hamiltonian",),
            ("steps", "hamiltonian"),
        ]:
            tree = _summed_terms(tree, *key)
        found[name_of(key)] = Definition(key, tree)
    return found


def _define_period(
    found: dict[str, Definition], settings: SystemSettings, parts: list[SegmentKeys]
) -> None:
    """Add T and omega, where they follow from each other or from the steps."""
    if "T" not in found and "omega" not in found:
        if settings.steps is None:
            cause = "the period is missing: define omega or T as a parameter or an axis"
            cause += ", or give duration in place of periods" * (settings.workflow == "evolve")
            raise WorkflowError(cause, parts[0].operator)
        found["T"] = _total_duration(parts)
    for name, other in (("T", "omega"), ("omega", "T")):
        if name not in found:
            found[name] = Definition(found[other].key, parse(f"{math.tau!r}/{other}"))


def _total_duration(parts: list[SegmentKeys]) -> Definition:
    durations = tuple(Syntax("name", name_of(p.duration)) for p in parts if p.duration)
    total = Syntax("sum", ("+",) * len(durations), durations) if durations else parse("1")
    return Definition(("steps",), total)


def period_of(names: Namespace) -> tuple[Real, Real]:
    """T and ω. A duration stands for the period, and then those names are the user's own."""
    if (name := name_of(DURATION)) in names.values:
        duration = _real(names, name, "it")
        if duration.high <= 0:
            raise WorkflowError(f"it must be positive, but is {duration.high:g}", DURATION)
        return duration, real.divide(_TAU, duration)
    return _real(names, "T", "the period T"), _real(names, "omega", "omega")


def system_of(
    names: Namespace, parts: list[SegmentKeys], horizon: Horizon | None, idle: bool
) -> System:
    """A single H must be periodic up to any `horizon`.

    With `idle`, kicks alone are followed by a period in which nothing happens.
    """
    is_periodic = horizon is not None and parts[0].duration == PERIOD
    segments, time = [], ZERO
    for part, hamiltonian in zip(parts, _operators(names, parts), strict=True):
        if part.duration is None:
            with blame(*part.operator):
                segments.append(Segment(hamiltonian.at_time(time), time, ONE, is_kick=True))
        else:
            duration = _real(names, name_of(part.duration), "it")
            segments.append(Segment(hamiltonian, time, duration, is_periodic))
            time = real.add(time, duration)
    period, omega = period_of(names)
    others = [real.divide(_TAU, omega)]
    if any(part.duration for part in parts):
        others.append(time)
    elif idle:
        segments.append(Segment(Operator(segments[0].hamiltonian.size, {}), ZERO, period))
    others = [other for other in others if other != period]
    size, subsystems = segments[0].hamiltonian.size, subsystems_of(x.hamiltonian for x in segments)
    system = System(size, tuple(segments), period, omega, tuple(others), subsystems=subsystems)
    return _repeating(system, segments[0].hamiltonian, horizon if is_periodic else None, names)


def static_system(names: Namespace, parts: list[SegmentKeys]) -> System:
    """For an H without t. Its period of 1 means nothing, whatever T and omega are."""
    (hamiltonian,) = _operators(names, parts)
    segment = Segment(hamiltonian, ZERO, ONE)
    return System(hamiltonian.size, (segment,), ONE, _TAU, subsystems=hamiltonian.subsystems)


def _repeating(
    system: System, operator: Operator, horizon: Horizon | None, names: Namespace
) -> System:
    """With the test that this operator is periodic, if it needs one."""
    if horizon is None:
        return system
    check = Periodicity(operator, system.period, horizon, names.grid)
    return system if check.is_proven else replace(system, periodicity=(*system.periodicity, check))


def in_sector(
    system: System, names: Namespace, count: int, most: int, key: Key, hint: str = ""
) -> System:
    """The system within the sector that `embedding_of` finds from the same arguments."""
    embedding = embedding_of(names, system.size, count, most, key, hint)
    return system if embedding is None else within(system, embedding)


def watched_levels(settings: SystemSettings, names: Namespace, system: System) -> list[LastLevel]:
    """The last levels of the ladders at whose cuts a state may not arrive."""
    if settings.converge is False:
        return []
    collapse = collapse_operators(names, system.users_size, len(settings.collapse or []))
    subsystems = system.subsystems | subsystems_of(collapse)
    symmetries = symmetries_of(names, system.users_size, settings.symmetry_count)
    system = replace(system, subsystems=subsystems)
    return last_levels(system, symmetries, settings.variation.raising)


def collapse_operators(names: Namespace, size: int, count: int) -> list[Operator]:
    """From so many entries of `collapse`, of which each may be a list."""
    return [x for i in range(count) for x in operators_at(names, size, "collapse", i)]


def general(system: System) -> System:
    return replace(system, segments=tuple(replace(s, is_hermitian=False) for s in system.segments))


def damped(closed: System, names: Namespace, count: int, horizon: Horizon | None) -> OpenSystem:
    """The Lindblad equation with the first `count` entries of `collapse`. Kicks take no time."""
    subject = f"an open system of {closed.size:,} levels is"
    limits.require_within(closed.size, limits.OPEN_SYSTEM_SIZE, subject, ("collapse",))
    collapse = collapse_operators(names, closed.size, count)
    with blame("collapse"):
        system, timed = OpenSystem.of(closed, collapse), [x for x in collapse if x.timed]
        if timed and closed.size <= limits.SUPEROPERATOR_LEVELS:
            # An operator's phase drops out of the dissipator, and so need not repeat.
            timed = [liouvillian(drift(Operator(closed.size, {}), timed), timed)]
    for operator in timed:
        checked = _repeating(system.without_jumps, operator, horizon, names)
        system = replace(system, without_jumps=checked)
    return system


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


def _summed_terms(tree: Syntax, *key: str | int) -> Syntax:
    """QuTiP's [H0, [H1, coefficient], ...] as H0 + coefficient*H1 + ...; other trees stay."""

    def is_matrix(part: Syntax) -> bool:
        return part.kind == "given" and part.value.ndim == 2

    terms = [x.children if x.kind == "list" else (x,) for x in tree.children]
    if tree.kind != "list" or not any(term and is_matrix(term[0]) for term in terms):
        return tree
    for i, term in enumerate(terms):
        if len(term) not in (1, 2):
            raise WorkflowError("a term is an operator, or [operator, coefficient]", (*key, i))
        if term[-1].kind == "list" or (term[-1].kind == "given" and term[-1].value.ndim == 1):
            raise WorkflowError(f"a coefficient cannot be an array; {AS_SAMPLES}", (*key, i, 1))
    products = tuple(Syntax("product", ("*",) * len(term), term) for term in terms)
    return Syntax("sum", ("+",) * len(products), products)

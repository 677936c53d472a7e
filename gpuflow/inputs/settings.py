"""The keys that every workflow has, and messages for keys that are wrong."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    Discriminator,
    Field,
    PrivateAttr,
    Tag,
    ValidationError,
    WithJsonSchema,
)

from gpuflow.errors import Key, WorkflowError, suggestion
from gpuflow.expr.subsystems import Raising
from gpuflow.inputs.cluster import Cluster
from gpuflow.keys import EmptyIfNull, Expression, Model, NamedExpressions, Positive

M = TypeVar("M", bound=Model)
Swept = TypeVar("Swept", bound="SweepSettings")
Other = TypeVar("Other")
_FORM = Discriminator(lambda v: "<mapping>" if isinstance(v, dict | BaseModel) else "<other>")
# A value that is checked as a model if it is a mapping, and else as the other type.
MappingOr = Annotated[Annotated[M, Tag("<mapping>")] | Annotated[Other, Tag("<other>")], _FORM]
TextOrArray = Annotated[Any, WithJsonSchema({"type": "string"})]  # an array only from Python

_FORMS = ("<mapping>", "<table>", "<list>", "<other>")  # pydantic puts them into a problem's key
_WANTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "a mapping of names",
    "model_type": "a mapping of keys",
}


class Range(Model):
    """Evenly spaced values. Give num or step."""

    start: Expression
    stop: Expression
    num: Expression = None
    """How many values. Both ends are included, unless endpoint is false."""
    step: Expression = None
    """The spacing; stop is included when a step lands on it."""
    scale: Literal["linear", "log"] = "linear"
    """With log and num, the spacing is geometric."""
    endpoint: bool | None = None
    """With num, false leaves stop out, as for an axis over one period."""

    def parts(self) -> dict[str, Any]:
        spacing = {k: x for k, x in self if k in ("num", "step") and x is not None}
        return {"start": self.start, "stop": self.stop, **spacing}


class TableAxis(Model):
    """An axis with a point for each row of a table."""

    table: Annotated[Any, WithJsonSchema({"type": ["string", "object"]})]
    """A CSV file with a header. From Python, also a DataFrame or a mapping of arrays."""
    columns: dict[str, str] | None = None
    """Names for expressions, each with its column's header. Default: all, by their headers."""


class Convergence(Model):
    """Raise a truncation at each point until the results stay."""

    up_to: Annotated[dict[str, Positive], Field(min_length=1)]
    """Whole-number parameters, each with the most that it may be raised to."""
    within: Annotated[float, Field(gt=0, lt=1)] = 1e-6
    """The change that is allowed, relative to the larger of 1 and a result's size."""


class Derivative(Model):
    of: Expression
    """A result, or an expression in results, parameters and axes."""
    by: str
    """A parameter or an axis. A flat list adds a last dimension."""
    order: Literal[1, 2] = 1


class Find(Model):
    """A search at every point. Give one of minimize, zero and fit."""

    vary: Annotated[
        dict[str, Annotated[list[Expression], Field(min_length=2, max_length=2)]],
        Field(min_length=1),
    ]
    """Parameters, each with its bounds. They start at their own values."""
    minimize: Expression = None
    """An expression in results, parameters and axes, to be made least."""
    zero: Expression = None
    """One to be made zero, or a list with one for each varied number."""
    fit: Expression = None
    """Residuals, whose sum of squares is to be made least."""
    over: Annotated[
        list[str],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        WithJsonSchema({"type": ["string", "array"]}),
    ] = Field(default_factory=list)
    """Axes along which the points share one set of values."""
    within: Annotated[float, Field(ge=1e-14, le=0.01)] = 1e-6
    """The accuracy that is wanted, relative to the bounds' width."""
    below: Expression = None
    """A search also ends once its objective is under this."""


class Variation(NamedTuple):
    """How a study wants a workflow to be built, beyond what its keys say."""

    # Axes of which only the value at this index is taken, so that it can set a size.
    pinned: Mapping[str, int] = {}
    raising: Raising | None = None
    free: frozenset[str] = frozenset()  # names to which each batch may give other values


class Settings(Model):
    workflow: str
    version: Literal[1] = 1
    """The version of this file format."""
    output: str | None = None
    """Path or URL of the result. Default: the file's stem + .zarr, in the current folder."""
    backend: Literal["auto", "numpy", "cupy", "pycuda", "magma"] = "auto"
    """auto is cupy with a usable GPU, else numpy."""
    cluster: MappingOr[Cluster, str] = "auto"
    """auto, cuda, cpu, direct, slurm, allocation, a scheduler's address or file, or a mapping."""
    chunks: Annotated[dict[str, Positive], EmptyIfNull] = Field(default_factory=dict)
    """Points per store chunk along each axis. Default: planned from size and cost."""

    def recorded(self) -> dict[str, Any]:
        """The keys that a store records: all but where it is and where it was computed."""
        placement = {"output", "backend", "cluster"}
        return self.model_dump(exclude=placement, exclude_none=True, by_alias=True)


def _form_of_axis(value: Any) -> str:
    if isinstance(value, TableAxis) or (
        isinstance(value, dict) and {"table", "columns"} & set(value)
    ):
        return "<table>"
    return "<mapping>" if isinstance(value, dict | BaseModel) else "<other>"


_ListedAxis = Annotated[Any, WithJsonSchema({"type": ["array", "string"]})]
AxisSettings = MappingOr[Range, _ListedAxis]
_SweptAxis = Annotated[
    Annotated[Range, Tag("<mapping>")]
    | Annotated[TableAxis, Tag("<table>")]
    | Annotated[_ListedAxis, Tag("<other>")],
    Discriminator(_form_of_axis),
]


class SweepSettings(Settings):
    parameters: NamedExpressions
    """Named numbers and functions of t, in any order."""
    operators: NamedExpressions
    """Named matrices, in any order."""
    sweep: Annotated[dict[str, _SweptAxis], EmptyIfNull] = Field(default_factory=dict)
    """The axes. The grid is their outer product, in written order."""
    derivatives: Annotated[dict[str, Derivative], EmptyIfNull] = Field(default_factory=dict)
    """Named slopes and curvatures of results."""
    find: Find | None = None
    """A minimum, a root or a fit at every point."""
    _variation: Variation = PrivateAttr(Variation())

    def recorded(self) -> dict[str, Any]:
        unused = () if self.derivatives else ("derivatives",)
        return {key: x for key, x in super().recorded().items() if key not in unused}

    def studied_expressions(self) -> dict[Key, Any]:
        """Those of `derivatives` and `find`, which may use results."""
        found: dict[Key, Any] = {
            ("derivatives", k, "of"): x.of for k, x in self.derivatives.items()
        }
        if self.find is not None:
            own = ("minimize", "zero", "fit", "below")
            found |= {("find", k): x for k, x in self.find if k in own and x is not None}
            for name, bounds in self.find.vary.items():
                found |= {("find", "vary", name, k): x for k, x in enumerate(bounds)}
        return found

    @property
    def variation(self) -> Variation:
        return self._variation

    def varied(self: Swept, keys: Mapping[str, Any] | None = None, **variation: Any) -> Swept:
        """A copy with other values of these keys, and of these fields of its `variation`."""
        changed = self.model_copy(update=keys)
        changed._variation = self._variation._replace(**variation)
        return changed


def one_or_list(choices: Any) -> tuple[BeforeValidator, WithJsonSchema]:
    """Annotations that let a list of a Literal's names be written as a single name too."""

    def listed(value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str) else value

    one = {"enum": list(get_args(choices))}
    schema = {"anyOf": [one, {"type": "array", "items": one}]}
    return BeforeValidator(listed), WithJsonSchema(schema)


def validate(model: type[M], data: Any) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as invalid:
        # A misspelt key explains a missing one, so it goes first.
        problem = min(invalid.errors(), key=lambda found: found["type"] != "extra_forbidden")
    key = tuple(part for part in problem["loc"] if part not in _FORMS)
    found = shown(problem["input"])
    match problem["type"]:
        case "extra_forbidden":
            known = _keys_beside(TableAxis if "<table>" in problem["loc"] else model, key)
            hint = suggestion(str(key[-1]), known) or f"; the keys are {', '.join(known)}"
            cause = "unknown key" + (hint)
        case "missing":
            cause = "this key is needed"
        case "literal_error":
            cause = f"must be {problem['ctx']['expected']}, but is {found}"
        case "value_error":
            cause = f"{problem['ctx']['error']}, but is {found}"
        case kind if kind in _WANTED:
            cause = f"must be {_WANTED[kind]}, but is {found}"
        case _:
            cause = f"{problem['msg'].replace('Input should', 'must')}, but is {found}"
    raise WorkflowError(cause, key)


def shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "empty" if value is None else str(value).lower()
    if isinstance(value, str | int | float):
        return repr(value)[:60]
    return "a mapping" if isinstance(value, dict) else f"a {type(value).__name__}"


def _keys_beside(model: type[Model], key: Key) -> list[str]:
    if len(key) > 1 and key[0] in model.model_fields:
        model = next(_models_in(model.model_fields[str(key[0])].annotation))
    return [field.alias or name for name, field in model.model_fields.items()]


def _models_in(annotation: Any) -> Iterator[type[Model]]:
    if isinstance(annotation, type) and issubclass(annotation, Model):
        yield annotation
    for inner in get_args(annotation):
        yield from _models_in(inner)

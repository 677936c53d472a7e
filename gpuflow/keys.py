"""What every model of a workflow's keys is built from."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, create_model

Positive = Annotated[int, Field(gt=0)]
Expression = Annotated[Any, WithJsonSchema({"type": ["string", "number", "array"]})]
EmptyIfNull = BeforeValidator(lambda value: {} if value is None else value)
NamedExpressions = Annotated[dict[str, Expression], EmptyIfNull, Field(default_factory=dict)]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


def key_of_expressions(name: str, description: str) -> type[Model]:
    """A model with a single key, under which a workflow names expressions."""
    field: Any = {name: (NamedExpressions, Field(default_factory=dict, description=description))}
    return create_model(f"{name.title()}Key", __base__=Model, **field)

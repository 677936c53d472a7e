"""What every model of a workflow's keys is built from."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

Positive = Annotated[int, Field(gt=0)]
Expression = Annotated[Any, WithJsonSchema({"type": ["string", "number", "array"]})]
EmptyIfNull = BeforeValidator(lambda value: {} if value is None else value)
NamedExpressions = Annotated[dict[str, Expression], EmptyIfNull, Field(default_factory=dict)]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)

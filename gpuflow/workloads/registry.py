"""The table of workloads. Each is a module here with `Settings`, its keys, and `build`."""

from importlib import import_module
from types import ModuleType
from typing import Any

from gpuflow.engine.workload import Workload
from gpuflow.errors import WorkflowError, suggestion
from gpuflow.inputs.document import Document
from gpuflow.inputs.settings import Settings, shown, validate

NAMES = ("floquet", "eig", "svd", "masked_matmul")


def _module(name: str) -> ModuleType:
    return import_module(f"{__package__}.{name}")


def settings_of(document: Document) -> Settings:
    name = document.data.get("workflow")
    if name not in NAMES:
        choices = f"{', '.join(NAMES[:-1])} or {NAMES[-1]}"
        if "workflow" not in document.data:
            raise WorkflowError(f"this key is needed; it must be {choices}", ("workflow",))
        hint = suggestion(str(name), NAMES)
        raise WorkflowError(f"must be {choices}, but is {shown(name)}{hint}", ("workflow",))
    settings: Settings = validate(_module(name).Settings, document.data)
    return settings


def build(settings: Settings, document: Document) -> Workload:
    workload: Workload = _module(settings.workflow).build(settings, document)
    return workload


def json_schema() -> dict[str, Any]:
    from pydantic.json_schema import models_json_schema

    models = [(_module(name).Settings, "validation") for name in NAMES]
    references, schema = models_json_schema(models, title="gpuflow workflow")  # type: ignore[arg-type]
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "oneOf": list(references.values()), **schema}

"""The table of workloads. Each is a module with a function `build(settings, document)`."""

from importlib import import_module
from types import ModuleType
from typing import Any, cast, get_type_hints

from gpuflow.engine.workload import Workload
from gpuflow.errors import WorkflowError, suggestion
from gpuflow.inputs.document import Document
from gpuflow.inputs.settings import Settings, shown, validate

# Each name's module. Only the one that a workflow names is imported.
_MODULES = {
    "floquet": "floquet.workload",
    "evolve": "evolve.workload",
    "eig": "eig.workload",
    "svd": "svd",
    "masked_matmul": "masked_matmul.workload",
}
NAMES = tuple(_MODULES)


def _module(name: str) -> ModuleType:
    return import_module(f"{__package__}.{_MODULES[name]}")


def _model(name: str) -> type[Settings]:
    """The model of a workload's keys is the type of the settings that its `build` takes."""
    return cast(type[Settings], get_type_hints(_module(name).build)["settings"])


def settings_of(document: Document) -> Settings:
    name = document.data.get("workflow")
    if name not in NAMES:
        choices = f"{', '.join(NAMES[:-1])} or {NAMES[-1]}"
        if "workflow" not in document.data:
            raise WorkflowError(f"this key is needed; it must be {choices}", ("workflow",))
        hint = suggestion(str(name), NAMES)
        raise WorkflowError(f"must be {choices}, but is {shown(name)}{hint}", ("workflow",))
    return validate(_model(name), document.data)


def build(settings: Settings, document: Document) -> Workload:
    workload: Workload = _module(settings.workflow).build(settings, document)
    return workload


def json_schema() -> dict[str, Any]:
    from pydantic.json_schema import models_json_schema

    models = [(_model(name), "validation") for name in NAMES]
    references, schema = models_json_schema(models, title="gpuflow workflow")  # type: ignore[arg-type]
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "oneOf": list(references.values()), **schema}

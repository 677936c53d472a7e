"""The table of workloads. Each is a module with a function `build(settings, document)`."""

import os
from importlib import import_module
from types import ModuleType
from typing import Any, cast, get_type_hints

from gpuflow.engine.workload import Workload
from gpuflow.errors import WorkflowError, blame, listed, suggestion
from gpuflow.inputs.document import Document
from gpuflow.inputs.settings import Settings, shown, validate
from gpuflow.inputs.tables import with_tables_read
from gpuflow.plugin import UserFunction
from gpuflow.workloads.user import discovery
from gpuflow.workloads.user.settings import UserSettings

# Each name's module. Only the one that a workflow names is imported.
_MODULES = {
    "floquet": "floquet.workload",
    "evolve": "evolve.workload",
    "steady": "steady.workload",
    "eig": "eig.workload",
    "svd": "svd",
    "masked_matmul": "masked_matmul.workload",
    "attention": "attention",
}
NAMES = tuple(_MODULES)


def _module(name: str) -> ModuleType:
    return import_module(f"{__package__}.{_MODULES[name]}")


def _model(name: str) -> type[Settings]:
    """The model of a workload's keys is the type of the settings that its `build` takes."""
    return cast(type[Settings], get_type_hints(_module(name).build)["settings"])


def definition_of(document: Document, plugin: str | os.PathLike[str] | None) -> UserFunction | None:
    """The user's function that the workflow names or holds. None for a built-in workload."""
    given = document.data.get("workflow")
    offered = {} if plugin is None else discovery.in_file(plugin)
    if isinstance(given, UserFunction):
        document.data["workflow"] = given.name
        return given
    with blame("workflow"):
        if callable(given):
            raise WorkflowError("a function needs the decorator @gpuflow.workload(outputs=...)")
        if given in NAMES and given in offered:
            raise WorkflowError(f"{given} is built in, so the one in {plugin} needs another name")
        if given in NAMES:
            return None
        if isinstance(given, str) and (found := offered.get(given) or discovery.installed(given)):
            return found
        known = [*NAMES, *offered, *discovery.installed_names()]
        if "workflow" not in document.data:
            raise WorkflowError(f"this key is needed; it must be {listed(known, 'or')}")
        hint = suggestion(str(given), known)
        if not hint and plugin is None:
            hint = "; for a function of your own, add --plugin FILE.py"
        raise WorkflowError(f"must be {listed(known, 'or')}, but is {shown(given)}{hint}")


def settings_of(document: Document, definition: UserFunction | None = None) -> Settings:
    model = UserSettings if definition else _model(document.data["workflow"])
    return with_tables_read(validate(model, document.data), document.folder)


def build(
    settings: Settings, document: Document, definition: UserFunction | None = None
) -> Workload:
    if definition is not None:
        from gpuflow.workloads.user import workload as user

        return user.build(cast(UserSettings, settings), document, definition)
    workload: Workload = _module(settings.workflow).build(settings, document)
    return workload


def json_schema() -> dict[str, Any]:
    from pydantic.json_schema import models_json_schema

    models = [(model, "validation") for model in (*map(_model, NAMES), UserSettings)]
    references, schema = models_json_schema(models, title="gpuflow workflow")  # type: ignore[arg-type]
    schema["$defs"][UserSettings.__name__]["properties"]["workflow"]["not"] = {"enum": list(NAMES)}
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "oneOf": list(references.values()), **schema}

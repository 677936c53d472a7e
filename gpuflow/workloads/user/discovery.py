"""Finding users' functions: in a file that the user names, or in installed packages."""

import os
import sys
from importlib.metadata import entry_points
from types import ModuleType

from gpuflow.errors import WorkflowError, blame, with_details
from gpuflow.inputs.paths import usable_path
from gpuflow.plugin import UserFunction
from gpuflow.workloads.user.own_files import PLUGIN_MODULE, recording_reads
from gpuflow.workloads.user.tracebacks import traceback_text

_GROUP = "gpuflow.workloads"


def in_file(given: str | os.PathLike[str]) -> dict[str, UserFunction]:
    """Run the file. As for a script, the modules beside it can be imported."""
    with blame("--plugin"):
        path = usable_path(given).resolve()
        try:
            source = path.read_bytes()
        except OSError as error:
            raise WorkflowError(f"{given} cannot be read: {error.strerror}") from None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        module = sys.modules[PLUGIN_MODULE] = ModuleType(PLUGIN_MODULE)
        module.__file__ = str(path)
        read: dict[str, str] = {}
        try:
            with recording_reads(read):
                exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            refusal = WorkflowError(f"{given} cannot be run:")
            raise with_details(refusal, traceback_text(error)) from None
        found = {name: x for name, x in vars(module).items() if isinstance(x, UserFunction)}
        if not found:
            raise WorkflowError(f"{given} has no function under @gpuflow.workload(outputs=...)")
    for definition in found.values():
        definition._files_read = read
    return {x.name: x for x in found.values()} | found


def installed_names() -> list[str]:
    """This imports none of them."""
    return sorted(entry_points(group=_GROUP).names)


def installed(name: str) -> UserFunction | None:
    offered = {x.value: x for x in entry_points(group=_GROUP, name=name)}
    if len(offered) > 1:
        raise WorkflowError(
            f"{name} is installed as {' and as '.join(sorted(offered))}; choose one with --plugin"
        )
    for value, entry_point in offered.items():
        try:
            found = entry_point.load()
        except (Exception, SystemExit) as error:
            refusal = WorkflowError(f"{value} cannot be imported:")
            raise with_details(refusal, traceback_text(error)) from None
        if not isinstance(found, UserFunction):
            raise WorkflowError(f"{value} is not a function under @gpuflow.workload(outputs=...)")
        return found
    return None

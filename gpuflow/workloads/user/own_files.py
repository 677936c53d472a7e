"""The user's own modules and data files, as opposed to those of libraries and of the system."""

import ast
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpuflow.errors import WorkflowError
from gpuflow.inputs.snapshots import FileStamps, files_fingerprint

PLUGIN_MODULE = "_gpuflow_plugin"  # for every file, so that renaming one changes no run's identity
SENT_MODULES = ("__main__", PLUGIN_MODULE)  # any other is imported by the workers
_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    Path(__file__).parents[2],
)
LIBRARY_FOLDERS = tuple(f"{folder}/" for folder in _FOLDERS)
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/etc/", "/usr/", f"{Path.home()}/.", f"{sys.prefix}/share/")
_WRITING = os.O_WRONLY | os.O_RDWR
_opened: ContextVar[dict[str, bool]] = ContextVar("opened")  # whether each was written
_as_imported: dict[str, tuple[Any, str]] = {}  # each module's spec, which a reload replaces


@cache
def is_installed(path: str) -> bool:
    """Also in a folder on PYTHONPATH, as by a cluster's module system or `pip install --target`."""
    if f"{path}/".startswith(LIBRARY_FOLDERS) or "site-packages" in (file := Path(path)).parts:
        return True
    return any(file.relative_to(x).parts[0] in _installed_in(x) for x in file.parents)


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """An editable installation leaves no RECORD beside its sources, and so stays the user's own."""
    records = (x.read_text("RECORD") or "" for x in distributions(path=[str(folder)]))
    return frozenset(line.split(",")[0].split("/")[0] for x in records for line in x.splitlines())


def is_own_module(name: str) -> bool:
    module = sys.modules.get(name)
    path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return name in SENT_MODULES or (path is not None and not is_installed(path))


def source_digests(names: Iterable[str]) -> dict[str, str]:
    """Of the user's own modules among these, and among those that they import. None is imported."""
    found: dict[str, str] = {}
    pending = set(names)
    while pending:
        if (name := pending.pop()) in found or (path := _own_source(name)) is None:
            continue
        tree = ast.parse(path.read_bytes(), path)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                pending |= {x.name for x in node.names}
            elif isinstance(node, ast.ImportFrom):
                parts = name.split(".") + [""] * (path.stem == "__init__")
                base = [*parts[: -node.level], *filter(None, [node.module])]
                pending |= {".".join(base), *(".".join([*base, x.name]) for x in node.names)}
            elif isinstance(node, ast.Module | ast.FunctionDef | ast.ClassDef):
                node.body = node.body[ast.get_docstring(node) is not None :]
        found[name] = hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:32]
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if _as_imported.get(name, [None])[0] is not spec or spec is None:
            _as_imported[name] = spec, found[name]
        elif _as_imported[name][1] != found[name]:
            raise WorkflowError(
                f"{path} has been edited since it was imported, so its old code would run; call "
                "importlib.reload on it, or restart Python"
            )
    return dict(sorted(found.items()))


def _own_source(name: str) -> Path | None:
    top, *inner = name.split(".")
    with suppress(ValueError, ImportError):  # it is no module, or one that has no spec
        if top not in SENT_MODULES and (spec := find_spec(top)) and spec.has_location:
            stem = (origin := Path(str(spec.origin))).parent.joinpath(*inner)
            paths = [stem / "__init__.py", Path(f"{stem}.py")] if inner else [origin]
            sources = (x for x in paths if x.suffix == ".py" and x.is_file())
            return next((x for x in sources if not is_installed(str(x))), None)
    return None


@contextmanager
def recording_reads(digests: dict[str, str]) -> Iterator[None]:
    """Adds the data files that this thread reads through Python, by the paths that it gives."""
    _listen()
    opened: dict[str, bool] = {}
    token = _opened.set(opened)
    try:
        yield
    finally:
        _opened.reset(token)
    for path, is_written in opened.items():
        whole = os.path.abspath(path)
        is_code = Path(path).suffix in (".py", ".pyc")
        is_data = not (is_written or is_code or whole.startswith(_SYSTEM_FOLDERS))
        if is_data and path not in digests and os.path.isfile(path) and not is_installed(whole):
            digests[path] = file_digest(path)


def file_digest(path: str) -> str:
    return files_fingerprint([FileStamps(os.path.realpath(path))])


@cache
def _listen() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        opened = _opened.get(None) if event == "open" else None
        if opened is not None and not isinstance(arguments[0], int):
            path = os.fsdecode(arguments[0])
            opened[path] = opened.get(path, False) or bool(arguments[2] & _WRITING)

    sys.addaudithook(note)

"""Telling installed libraries from the user's own modules."""

import site
import sysconfig
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

_LIBRARY_FOLDERS = tuple(
    f"{folder}/"
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        Path(__file__).parents[2],
    )
)


def is_library_folder(path: str) -> bool:
    """Whether it lies in one that this Python searches without being told to."""
    return f"{path}/".startswith(_LIBRARY_FOLDERS)


@cache
def is_installed(path: str) -> bool:
    """Also in a folder on PYTHONPATH, as by a cluster's module system or `pip install --target`."""
    if is_library_folder(path) or "site-packages" in (file := Path(path)).parts:
        return True
    return any(file.relative_to(x).parts[0] in _installed_in(x) for x in file.parents)


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """An editable installation leaves no RECORD beside its sources, and so stays the user's own."""
    records = (x.read_text("RECORD") or "" for x in distributions(path=[str(folder)]))
    return frozenset(line.split(",")[0].split("/")[0] for x in records for line in x.splitlines())

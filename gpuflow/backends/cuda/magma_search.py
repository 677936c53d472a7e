"""Finding the MAGMA library without loading it."""

import os
import sys
from collections.abc import Iterator
from ctypes.util import find_library
from importlib.util import find_spec
from pathlib import Path

VARIABLE = "GPUFLOW_MAGMA"
HOW_TO_INSTALL = (
    "install it with: conda install -c conda-forge libmagma, or install PyTorch's CUDA wheel, "
    f"or set {VARIABLE} to the library's path"
)


def find_magma() -> str | None:
    """The library's path, or its name if the loader finds it."""
    if named := os.environ.get(VARIABLE):
        path = Path(named)
        return next(_in_folder(path), None) if path.is_dir() else named if path.is_file() else None
    return next(_candidates(), None)


def missing_for_magma() -> str | None:
    if find_magma():
        return None
    if named := os.environ.get(VARIABLE):
        return f"{VARIABLE} is {named}, which is not the MAGMA library or a folder that holds it"
    return f"the MAGMA library cannot be found; {HOW_TO_INSTALL}"


def _candidates() -> Iterator[str]:
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        yield from _in_folder(Path(folder))
    if name := find_library("magma"):
        yield name
    for prefix in filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX"))):
        yield from _in_folder(Path(prefix, "lib"))
    if (torch := find_spec("torch")) and torch.origin:
        yield from map(str, Path(torch.origin).parent.glob("lib/libtorch_cuda_linalg.so"))


def _in_folder(folder: Path) -> Iterator[str]:
    return map(str, sorted(folder.glob("libmagma.so*")))

"""The options of a run, as the command and the Python interface take them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True, kw_only=True)
class SweepOptions:
    """The keyword arguments of `gpuflow.sweep`, which describes them."""

    output: str | os.PathLike[str] | None = None
    set: Mapping[str, Any] | None = None
    backend: str | None = None
    cluster: str | Mapping[str, Any] | None = None
    workers: int | None = None
    dashboard: str | None = None
    client: "Client | None" = None
    keep_open: bool = False
    report: str | os.PathLike[str] | None = None
    reuse: str | os.PathLike[str] | None = None
    plugin: str | os.PathLike[str] | None = None
    dry_run: bool = False
    overwrite: bool = False
    quiet: bool = False
    verbose: bool = False


@dataclass(frozen=True, kw_only=True)
class Options(SweepOptions):
    """With those that only the package itself gives."""

    command: str | None = None  # that resumes the run
    chunks_per_task: int | None = None
    on_prepared: Callable[[], None] = lambda: None  # called once the output is this run's store
    on_warning: Callable[[str], None] = lambda text: None

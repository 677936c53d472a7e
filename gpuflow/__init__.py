"""Batched matrix jobs on Dask GPU clusters. Only the names listed here are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpuflow._version import __version__
from gpuflow.api import function, plot, status, submit, sweep
from gpuflow.errors import RunError, WorkflowError
from gpuflow.plugin import workload

if TYPE_CHECKING:
    from gpuflow import analysis, linalg
    from gpuflow.detached.job import Job

__all__ = [
    "Job",
    "RunError",
    "WorkflowError",
    "__version__",
    "analysis",
    "function",
    "linalg",
    "plot",
    "status",
    "submit",
    "sweep",
    "workload",
]


def __getattr__(name: str) -> Any:
    if name in ("analysis", "linalg"):  # on first use, so that `gpuflow --help` stays instant
        return import_module(f"gpuflow.{name}")
    if name == "Job":
        return import_module("gpuflow.detached.job").Job
    raise AttributeError(f"module 'gpuflow' has no attribute '{name}'")

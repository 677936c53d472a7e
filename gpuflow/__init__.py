"""Floquet sweeps on Dask GPU clusters. Only the names listed here are public."""

from gpuflow._version import __version__
from gpuflow.api import sweep
from gpuflow.errors import RunError, WorkflowError

__all__ = ["RunError", "WorkflowError", "__version__", "sweep"]

"""Keeping a cluster able to start workers after the run's working folder has been removed.

Python starts no process from a folder that is gone. So the cluster's own process leaves it. Each
worker loads this module first, and goes back if it can, since a user's function may read there.
"""

import os
from contextlib import suppress
from typing import Any

_VARIABLE = "GPUFLOW_WORKING_FOLDER"


def remember(fallback: str) -> None:
    """For the workers that this process starts from now on."""
    require_any(fallback)
    os.environ[_VARIABLE] = os.getcwd()


def require_any(fallback: str) -> None:
    try:
        os.getcwd()
    except FileNotFoundError:
        os.chdir(fallback)


def dask_setup(worker: Any) -> None:
    with suppress(OSError):
        os.chdir(os.environ[_VARIABLE])

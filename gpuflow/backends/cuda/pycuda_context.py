"""Letting a user's PyCUDA code run in the context that CuPy uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any


@cache
def _primary_context() -> Any:
    """None without PyCUDA."""
    if find_spec("pycuda") is None:
        return None
    import cupy

    try:
        from pycuda import driver
    except ImportError:  # a function that needs it shows why, and the others are not held up
        return None
    driver.init()
    return driver.Device(cupy.cuda.Device().id).retain_primary_context()


@contextmanager
def current_for_pycuda() -> Iterator[None]:
    """PyCUDA keeps its own stack of contexts for each thread."""
    if (context := _primary_context()) is None:
        yield
        return
    context.push()
    try:
        yield
    finally:
        context.pop()

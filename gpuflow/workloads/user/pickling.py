"""Sending a user's function to the workers, and making sure that it is the same one there."""

import functools
import io
import linecache
import marshal
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle

from gpuflow.errors import RunError
from gpuflow.plugin import UserFunction
from gpuflow.workloads.user.fingerprint import Fingerprint
from gpuflow.workloads.user.own_files import LIBRARY_FOLDERS, PLUGIN_MODULE, SENT_MODULES

_CACHE: Any = type(functools.cache(abs))
_packing = threading.Lock()  # cloudpickle's list of modules is shared by all threads


def _cached(function: Callable[..., Any], settings: dict[str, Any]) -> Any:
    return functools.lru_cache(**settings)(function)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        # A cache pickles as its name, which a worker cannot look up in a script or a notebook.
        if isinstance(obj, _CACHE) and obj.__module__ in SENT_MODULES:
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, CodeType):  # cloudpickle would drop the file's name from tracebacks
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def _pickled(function: Any) -> bytes:
    with _packing, io.BytesIO() as file:
        if PLUGIN_MODULE in sys.modules:
            cloudpickle.register_pickle_by_value(sys.modules[PLUGIN_MODULE])
        _Pickler(file).dump(function)
        return file.getvalue()


class PickledFunction:
    """The function as it was before its trial, which may fill caches that cannot be sent."""

    def __init__(self, definition: UserFunction, fingerprint: Fingerprint) -> None:
        self._name, self._function = definition.name, definition.function
        self._python, self._pickled, self.why_not_sent = sys.version_info[:2], b"", ""
        # With a version, the user vouches for the values.
        digests = fingerprint.imported.items()
        self._expected = {
            k: x for k, x in digests if k in fingerprint.of_code or not definition.version
        }
        folders = map(os.path.abspath, sys.path)
        self._folders = [x for x in folders if not f"{x}/".startswith(LIBRARY_FOLDERS)]
        for path in fingerprint.files:
            linecache.checkcache(path)
        self._sources = {path: linecache.getlines(path) for path in fingerprint.files}
        try:
            self._pickled = _pickled(definition.function)
        except Exception as error:
            what = f"it uses {fingerprint.unrecorded[0]}" if fingerprint.unrecorded else error
            self.why_not_sent = (
                f"{self._name} cannot be sent to a worker, since {what}; make such a value inside "
                "the function, or use the direct cluster"
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_function": None}

    def function(self) -> Callable[..., Any]:
        """In the process that packed it, this is the user's own object."""
        if self._function is None:
            self._function = self._unpacked()
        return self._function

    def _unpacked(self) -> Any:
        worker = f"a worker on {socket.gethostname()}"
        if sys.version_info[:2] != self._python:
            theirs, ours = ("{}.{}".format(*x) for x in (sys.version_info, self._python))
            raise RunError(f"{worker} has Python {theirs}, but {self._name} is from Python {ours}")
        sys.path += [x for x in self._folders if x not in sys.path and os.path.isdir(x)]
        try:
            function = pickle.loads(self._pickled)
        except Exception as error:
            raise RunError(
                f"{worker} cannot load {self._name} ({type(error).__name__}: {error}); install "
                "the same modules there"
            ) from None
        found = Fingerprint(function).imported
        if other := [key for key, x in found.items() if self._expected.get(key, x) != x]:
            raise RunError(
                f"{worker} has a different version of {self._name}: {other[0]} differs; install "
                "the same there, and restart it"
            )
        for path, lines in self._sources.items():  # so that a traceback shows a notebook's lines
            linecache.cache[path] = (sum(map(len, lines)), None, lines, path)
        return function

"""Recognising a GPU that its process can no longer use, as after an illegal memory access."""

import re
import traceback
from contextlib import suppress

import numpy as np

from gpuflow.backends.base import Backend
from gpuflow.errors import RunError

# A user's function may reach a GPU through a library of its own, which the back end cannot probe.
_STICKY = re.compile(
    r"(cuda_?error_?)(illegal|launch_?fail|misaligned|hardware_?stack|assert|ecc_?uncorrectable)"
    r"|illegal memory access|device-side assert",
    re.IGNORECASE,
)


class DeviceLostError(RunError):
    """Only a new process can use the GPU again. It holds plain values, so that it can be sent."""

    def __init__(self, cause: str, traceback_text: str = "") -> None:
        super().__init__(cause)
        self.traceback_text = traceback_text
        self.points = np.zeros(0, np.int64)  # of the batch that was on the device
        self.is_bystander = False  # another thread's batch broke it
        self.gpu = self.slot = ""  # which GPU it is, and whose process used it

    @classmethod
    def caused_by(cls, error: BaseException) -> "DeviceLostError":
        first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
        return cls(first_line, "".join(traceback.format_exception(error)).rstrip())


def require_working_device(backend: Backend, error: BaseException) -> None:
    """Call this after an error. It raises if the device would fail every later call too."""
    if isinstance(error, DeviceLostError):
        raise error
    if _STICKY.search(str(error)):
        raise DeviceLostError.caused_by(error) from None
    try:
        with suppress(MemoryError):
            backend.to_host(backend.xp.zeros(1))
    except RuntimeError:
        raise DeviceLostError.caused_by(error) from None

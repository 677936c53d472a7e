"""Why points are flagged or not computed. A solver may say so beside their statuses."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array, Backend

CAUSE = "<cause>"  # the name of the codes among a solver's arrays; no result can have it
UNKNOWN = ""
RAISED = "<raised>"  # the name of an array of objects: a `Raised` where the status is 0


class Raised(NamedTuple):
    """An exception in a user's function."""

    place: str  # its type and line; exceptions that agree in these are shown as one
    traceback: str


# Only the texts leave a process, so each process numbers them as it meets them.
_texts = [UNKNOWN]
_lock = threading.Lock()


def cause_codes(masks: Mapping[str, Array], count: int, backend: Backend) -> np.ndarray:
    """For each of so many points, the first cause whose mask holds there."""
    codes = np.zeros(count, np.uint8)
    for text, mask in reversed(list(masks.items())):
        with _lock:
            if text not in _texts:
                _texts.append(text)
        codes[backend.to_host(mask)] = _texts.index(text)
    return codes


def cause_text(code: int) -> str:
    return _texts[code]

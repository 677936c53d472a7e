"""Why points are flagged. Beside their statuses, a solver may give each point a cause's code."""

import threading
from collections.abc import Mapping

import numpy as np

from gpuflow.backends.base import Array, Backend

CAUSE = "<cause>"  # the name of the codes among a solver's arrays; no result can have it
UNKNOWN = ""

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

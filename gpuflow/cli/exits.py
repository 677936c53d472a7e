"""Exit statuses, and leaving with a message."""

import sys
from contextlib import suppress
from enum import IntEnum
from typing import NoReturn

from gpuflow.text import printable


class Exit(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    FLAGGED = 3
    INTERRUPTED = 130


def leave(status: Exit, *lines: str) -> NoReturn:
    with suppress(OSError):  # after a hang-up the terminal may be gone
        for line in lines:
            print(printable(line), file=sys.stderr)
    sys.exit(status.value)

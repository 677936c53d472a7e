"""An exception in a user's code, without gpuflow's own frames."""

import traceback
from pathlib import Path
from types import TracebackType

_PACKAGE = f"{Path(__file__).parents[2]}/"
_LONGEST = 20_000  # characters; a message may hold a whole array


def _users_part(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    return frames


def traceback_text(error: BaseException) -> str:
    text = "".join(traceback.format_exception(type(error), error, _users_part(error))).rstrip()
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]} ..."


def place_of(error: BaseException) -> str:
    """Its type and the lines that led to it. Its message may differ from point to point."""
    lines = (
        f"{frame.f_code.co_name}:{line}" for frame, line in traceback.walk_tb(_users_part(error))
    )
    return " ".join([type(error).__name__, *dict.fromkeys(lines)])

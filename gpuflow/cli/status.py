"""`gpuflow status` and `gpuflow cancel`"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import click

from gpuflow.cli.completion import a_path
from gpuflow.cli.exits import Exit, leave
from gpuflow.errors import RunError, WorkflowError
from gpuflow.text import printable

_SECONDS_BETWEEN_LINES = 10.0  # where there is no terminal for one line that changes


@click.command()
@click.argument("store", shell_complete=a_path)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--watch", is_flag=True, help="Follow the run to its end, and exit as it did.")
def status(store: str, as_json: bool, watch: bool) -> None:
    """Count the points of STORE that are done, flagged and missing, and say how its run stands."""
    from gpuflow.inputs.paths import resolve
    from gpuflow.report.status import status_lines, status_of

    try:
        url = resolve(store, Path.cwd())
        found = _watched(url, is_silent=as_json) if watch else status_of(url)
    except WorkflowError as error:
        leave(Exit.BAD_INPUT, f"error: {error}")
    except KeyboardInterrupt:
        leave(Exit.INTERRUPTED, "The run goes on.")
    print(json.dumps(found) if as_json else "\n".join(map(printable, status_lines(found))))
    if watch and found["state"] != "finished":
        leave(Exit.INTERRUPTED if found["state"] in ("cancelled", "interrupted") else Exit.FAILED)
    if watch and found["flagged"]:
        leave(Exit.FLAGGED)


def _watched(url: str, is_silent: bool) -> dict[str, Any]:
    from gpuflow.report.status import follow, progress_text

    erase = "\r\x1b[K" if sys.stdout.isatty() and not is_silent else ""
    dashboard, kind, last_line = None, None, 0.0
    for found in follow(url):
        print(erase, end="")
        if is_silent or not found["running"]:
            continue
        if found["dashboard"] and found["dashboard"] != dashboard:
            dashboard = found["dashboard"]
            print(printable(f"{'Dashboard':<10} {dashboard} on {found['host']}"))
        is_news = kind != (kind := (found["state"], found["rate"] is None))
        if erase or is_news or time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            print(f"{'Progress':<10} {progress_text(found)}", end="" if erase else "\n", flush=True)
    return found


@click.command()
@click.argument("store", shell_complete=a_path)
def cancel(store: str) -> None:
    """End the run that writes STORE, from any machine that sees it. It can be resumed."""
    from gpuflow.detached import job
    from gpuflow.inputs.paths import resolve

    try:
        was_active = job.cancel(url := resolve(store, Path.cwd()))
    except WorkflowError as error:
        leave(Exit.BAD_INPUT, f"error: {error}")
    except RunError as error:
        leave(Exit.FAILED, f"error: {error}")
    done = "Cancelled. Finished chunks are kept, and the same sweep resumes."
    print(done if was_active else printable(f"No run is writing {url}"))

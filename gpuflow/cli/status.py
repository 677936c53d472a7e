"""`gpuflow status`"""

import json
from pathlib import Path

import click

from gpuflow.cli.exits import Exit, leave
from gpuflow.errors import WorkflowError
from gpuflow.report.text import printable


@click.command()
@click.argument("store")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(store: str, as_json: bool) -> None:
    """Count the points of STORE that are done, flagged and missing.

    It works during a run too.
    """
    from gpuflow.inputs.paths import resolve
    from gpuflow.report.status import status_lines, status_of

    try:
        found = status_of(resolve(store, Path.cwd()))
    except WorkflowError as error:
        leave(Exit.BAD_INPUT, f"error: {error}")
    print(json.dumps(found) if as_json else "\n".join(map(printable, status_lines(found))))

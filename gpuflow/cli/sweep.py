"""`gpuflow sweep`"""

import atexit
import gc
import shlex
import signal
import sys
from contextlib import nullcontext
from typing import Any

import click

from gpuflow.cli.exits import Exit, leave
from gpuflow.errors import RunError, WorkflowError, lines_of


@click.command()
@click.argument("file")
@click.option(
    "-o", "--output", metavar="PATH", help="Path or URL of the result.  [default: STEM.zarr]"
)
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change one value of the file, as in sweep.amp.num=500. May be repeated.",
)
@click.option("--backend", metavar="NAME", help="auto, numpy, cupy, pycuda or magma.")
@click.option(
    "--cluster", metavar="KIND", help="auto, cuda, cpu, direct, slurm, or a scheduler's address."
)
@click.option("--workers", type=int, help="How many to start.  [default: one per GPU, or per core]")
@click.option(
    "--dashboard", metavar="HOST:PORT", help="Where to serve it.  [default: 127.0.0.1:8787]"
)
@click.option(
    "--keep-open", is_flag=True, help="Leave the dashboard up after the run, until Ctrl-C."
)
@click.option("--report", metavar="FILE.html", help="Write Dask's performance report.")
@click.option("--reuse", metavar="OLD.zarr", help="Copy the points that an earlier run has.")
@click.option(
    "--plugin", metavar="FILE.py", help="Run this file, which defines the workflow's function."
)
@click.option("--dry-run", is_flag=True, help="Check the file and print the plan; start nothing.")
@click.option("--overwrite", is_flag=True, help="Replace a gpuflow store at the output.")
@click.option("-q", "--quiet", is_flag=True, help="Print only errors and flagged points.")
def sweep(file: str, assignments: tuple[str, ...], **options: Any) -> None:
    """Run the workflow in FILE, or resume it.

    Exit status: 0 done; 1 failed, and can be resumed; 2 bad input; 3 done, with flagged points;
    130 interrupted.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    atexit.register(gc.freeze)  # collecting what was imported would only delay the end
    to_resume = ["gpuflow", *sys.argv[1:]]

    def drop_overwrite() -> None:
        to_resume[:] = [argument for argument in to_resume if argument != "--overwrite"]

    try:
        from gpuflow.engine.executors.own_cluster import head_start

        may_use_gpus = options["cluster"] in (None, "auto", "cuda") and not options["dry_run"]
        # A plug-in adds to the search path, which the cluster's processes must inherit.
        with head_start() if may_use_gpus and not options["plugin"] else nullcontext():
            from gpuflow.inputs.document import parse_assignment
            from gpuflow.launch import Options, launch

            changes = dict(map(parse_assignment, assignments))
            chosen = Options(assignments=changes, on_prepared=drop_overwrite, **options)
            _, finished = launch(file, chosen)
    except WorkflowError as error:
        leave(Exit.BAD_INPUT, *lines_of(error))
    except RunError as error:
        leave(Exit.FAILED, *lines_of(error), _how_to_resume(to_resume))
    except KeyboardInterrupt:
        leave(Exit.INTERRUPTED, "Interrupted.", _how_to_resume(to_resume))
    if finished.tally.flagged:
        leave(Exit.FLAGGED)


def _how_to_resume(command: list[str]) -> str:
    if "--overwrite" in command:
        return f"Nothing was computed. To try again: {shlex.join(command)}"
    return f"Finished chunks are kept. To resume: {shlex.join(command)}"

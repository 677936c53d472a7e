"""`gpuflow sweep`"""

import atexit
import gc
import os
import shlex
import signal
import sys
from contextlib import nullcontext
from typing import Any

import click

from gpuflow.choices import BACKENDS, CLUSTERS
from gpuflow.cli.completion import a_path, one_of
from gpuflow.cli.exits import Exit, leave
from gpuflow.errors import Cancelled, RunError, WorkflowError, lines_of


@click.command()
@click.argument("file", shell_complete=a_path)
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    shell_complete=a_path,
    help="Path or URL of the result.  [default: STEM.zarr]",
)
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change one value of the file, as in sweep.amp.num=500. May be repeated.",
)
@click.option(
    "--backend",
    metavar="NAME",
    shell_complete=one_of(BACKENDS),
    help="auto, numpy, cupy, pycuda or magma.",
)
@click.option(
    "--cluster",
    metavar="KIND",
    shell_complete=one_of(CLUSTERS),
    help=f"{', '.join(CLUSTERS)}, or a scheduler's address or file.",
)
@click.option("--workers", type=int, help="How many to start.  [default: one per GPU, or per core]")
@click.option(
    "--dashboard", metavar="HOST:PORT", help="Where to serve it.  [default: 127.0.0.1:8787]"
)
@click.option(
    "--keep-open", is_flag=True, help="Leave the dashboard up after the run, until Ctrl-C."
)
@click.option(
    "--report", metavar="FILE.html", shell_complete=a_path, help="Write Dask's performance report."
)
@click.option(
    "--reuse",
    metavar="OLD.zarr",
    shell_complete=a_path,
    help="Copy the points that an earlier run has.",
)
@click.option(
    "--plugin",
    metavar="FILE.py",
    shell_complete=a_path,
    help="Run this file, which defines the workflow's function.",
)
@click.option("--detach", is_flag=True, help="Check the file, start the run, and return.")
@click.option("--dry-run", is_flag=True, help="Check the file and print the plan; start nothing.")
@click.option("--overwrite", is_flag=True, help="Replace a gpuflow store at the output.")
@click.option("-q", "--quiet", is_flag=True, help="Print only errors and flagged points.")
@click.option(
    "-v", "--verbose", is_flag=True, help="Also print workers' comings and goings, and tracebacks."
)
def sweep(file: str, assignments: tuple[str, ...], detach: bool, **options: Any) -> None:
    """Run the workflow in FILE, or resume it.

    Exit status: 0 done; 1 failed, and can be resumed; 2 bad input; 3 done, with flagged points;
    130 interrupted or cancelled.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    atexit.register(gc.freeze)  # collecting what was imported would only delay the end
    to_resume = ["gpuflow", *sys.argv[1:]]

    once_prepared = [argument for argument in to_resume if argument != "--overwrite"]

    def drop_overwrite() -> None:
        to_resume[:] = once_prepared

    try:
        from gpuflow.engine.executors.own_cluster import head_start

        may_use_gpus = options["cluster"] in (None, "auto", "cuda") and not options["dry_run"]
        # A plug-in adds to the search path, which the cluster's processes must inherit.
        with head_start() if may_use_gpus and not (options["plugin"] or detach) else nullcontext():
            from gpuflow.inputs.document import parse_assignment
            from gpuflow.launch import launch
            from gpuflow.options import Options

            chosen = Options(
                set=dict(map(parse_assignment, assignments)),
                command=f"cd {shlex.quote(os.getcwd())} && {shlex.join(once_prepared)}",
                on_prepared=drop_overwrite,
                **options,
            )
            if detach:
                from gpuflow.detached.submission import submit

                submit(file, chosen)
                return
            _, finished = launch(file, chosen)
    except WorkflowError as error:
        leave(Exit.BAD_INPUT, *lines_of(error))
    except RunError as error:
        has_more = hasattr(error, "__notes__") and not options["verbose"]
        hint = ["With -v it shows the tracebacks."] if has_more else []
        leave(Exit.FAILED, *lines_of(error), *hint, _how_to_resume(to_resume))
    except KeyboardInterrupt as interrupt:
        word = "Cancelled." if isinstance(interrupt, Cancelled) else "Interrupted."
        leave(Exit.INTERRUPTED, word, _how_to_resume(to_resume))
    if finished.tally.flagged:
        leave(Exit.FLAGGED)


def _how_to_resume(command: list[str]) -> str:
    if "--overwrite" in command:
        return f"Nothing was computed. To try again: {shlex.join(command)}"
    return f"Finished chunks are kept. To resume: {shlex.join(command)}"

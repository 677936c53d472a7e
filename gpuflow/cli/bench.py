"""`gpuflow bench`"""

import json
import os
import signal
from contextlib import closing
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import click

from gpuflow.bench import NAMES
from gpuflow.cli.exits import Exit, leave
from gpuflow.errors import RunError, WorkflowError


@click.command()
@click.argument("name", type=click.Choice(list(NAMES)))
@click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object in place of the table."
)
@click.option(
    "--plot",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="Also draw it, as a .png, .svg or .pdf.  [default: bench-NAME.png]",
)
@click.option("--quick", is_flag=True, help="Small sizes: a check that it runs, not a measurement.")
@click.option("--only", multiple=True, metavar="TEXT", help="The cases with this in their title.")
def bench(name: str, as_json: bool, plot: str | None, quick: bool, only: tuple[str, ...]) -> None:
    """Compare gpuflow with other ways to do the same, on this machine."""
    from gpuflow.bench.harness import machine, printing
    from gpuflow.bench.harness.table import Comparison, Table
    from gpuflow.cli.plot import FORMATS

    def say(text: str) -> None:
        if not as_json:
            print(text, flush=True)

    def show(case: Comparison) -> None:
        say(f"\n{printing.case_text(case)}")

    path = Path(plot or f"bench-{name}.png")
    can_draw = path.suffix.lower() in FORMATS and os.access(path.parent, os.W_OK)
    if plot is not None and not can_draw:
        leave(
            Exit.BAD_INPUT,
            f"error: --plot must be a .png, .svg or .pdf that can be written: {path}",
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that finished rows are shown
    hardware, table = machine.hardware(), Table(quick, only, show)
    say(printing.hardware_text(hardware))
    try:
        with closing(import_module(f"gpuflow.bench.{NAMES[name]}.{name}").cases(table)) as cases:
            table.run(cases)
    except (RunError, WorkflowError) as error:
        leave(Exit.FAILED, f"error: {error}")
    except KeyboardInterrupt:
        leave(Exit.INTERRUPTED, "Interrupted.")
    for need, reason in table.left_out.items():
        say(f"\nLeft out: what needs {need}, since {reason}")
    if not table.cases:
        leave(Exit.BAD_INPUT, "error: no case that can run here has that in its title")
    if as_json:
        cases = list(map(asdict, table.cases))
        found = {"name": name, "quick": quick, "hardware": hardware, "cases": cases}
        print(json.dumps(found | {"left_out": table.left_out}, indent=1))
    if plot is not None:
        title = printing.hardware_text(hardware).partition("\n")[0]
        printing.save_picture(table.cases, title, path)
        say(f"\nWrote {path}")

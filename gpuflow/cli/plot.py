"""`gpuflow plot`"""

import re
from pathlib import Path

import click

from gpuflow.cli.completion import a_path
from gpuflow.cli.exits import Exit, leave
from gpuflow.errors import WorkflowError
from gpuflow.text import printable

FORMATS = (".png", ".svg", ".pdf")


@click.command()
@click.argument("store", shell_complete=a_path)
@click.option("-o", "--output", metavar="FILE", help="A .png, .svg or .pdf.  [default: STEM.png]")
@click.option("--variable", metavar="NAME", help="The result to show.")
@click.option(
    "--select",
    multiple=True,
    metavar="AXIS=VALUE",
    help="Fix an axis at its nearest value, or a dimension such as level. May be repeated.",
)
@click.option(
    "--x", metavar="NAME", help="The coordinate to draw against.  [default: the first axis]"
)
@click.option("--levels", metavar="LIST", help="Only these levels, as in 0,1,4-7.")
@click.option("--mean", metavar="AXIS", help="Show the mean over an axis, with its standard error.")
@click.option("--log", is_flag=True, help="Show the values on a logarithmic scale.")
def plot(
    store: str,
    output: str | None,
    variable: str | None,
    select: tuple[str, ...],
    x: str | None,
    levels: str | None,
    mean: str | None,
    log: bool,
) -> None:
    """Draw the picture that suits the result in STORE."""
    from gpuflow.inputs.paths import resolve, usable_path
    from gpuflow.report.plot import draw

    try:
        url = resolve(store, Path.cwd())
        path = usable_path(output or f"{Path(url).stem}.png")
        if path.suffix.lower() not in FORMATS:
            raise WorkflowError(f"--output must end in {', '.join(FORMATS)}, but is {path}")
        chosen = None if levels is None else _levels(levels)
        figure = draw(url, variable, dict(map(_selection, select)), x, chosen, log, mean)
        try:
            figure.savefig(path, dpi=150)
        except OSError as error:
            raise WorkflowError(f"{path} cannot be written: {error.strerror}") from None
    except WorkflowError as error:
        leave(Exit.BAD_INPUT, f"error: {error}")
    print(printable(f"Wrote {path}"))


def _levels(text: str) -> list[int]:
    runs = [re.fullmatch(r"\s*([0-9]{1,6})(?:-([0-9]{1,6}))?\s*", part) for part in text.split(",")]
    if None in runs:
        raise WorkflowError(f"--levels needs numbers and ranges, as in 0,1,4-7, but got '{text}'")
    return [k for run in runs if run for k in range(int(run[1]), int(run[2] or run[1]) + 1)]


def _selection(text: str) -> tuple[str, float]:
    from gpuflow.expr.language.interpreter import interpret
    from gpuflow.expr.language.syntax import parse
    from gpuflow.expr.language.values import as_constant
    from gpuflow.inputs.files import Files

    axis, _, value = text.partition("=")
    try:
        return axis.strip(), as_constant(interpret(parse(value), {}, Files(Path.cwd()).load), "it")
    except WorkflowError:
        raise WorkflowError(f"--select needs AXIS=NUMBER, as in f=7.5, but got '{text}'") from None

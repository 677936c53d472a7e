"""`gpuflow plot`"""

from pathlib import Path

import click

from gpuflow.cli.exits import Exit, leave
from gpuflow.errors import WorkflowError
from gpuflow.report.text import printable


@click.command()
@click.argument("store")
@click.option("-o", "--output", metavar="FILE", help="A .png, .svg or .pdf.  [default: STEM.png]")
@click.option("--variable", metavar="NAME", help="The result to show.")
@click.option(
    "--select",
    multiple=True,
    metavar="AXIS=VALUE",
    help="Fix an axis at its nearest value, or a dimension such as level. May be repeated.",
)
def plot(store: str, output: str | None, variable: str | None, select: tuple[str, ...]) -> None:
    """Draw the picture that suits the result in STORE."""
    from gpuflow.inputs.paths import resolve, usable_path
    from gpuflow.report.plot import save_plot

    try:
        url = resolve(store, Path.cwd())
        path = usable_path(output or f"{Path(url).stem}.png")
        save_plot(url, path, variable, dict(map(_selection, select)))
    except WorkflowError as error:
        leave(Exit.BAD_INPUT, f"error: {error}")
    print(printable(f"Wrote {path}"))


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

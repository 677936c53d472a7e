"""`gpuflow new`"""

import re
import shutil
from pathlib import Path

import click

from gpuflow.cli.completion import one_of
from gpuflow.cli.exits import Exit, leave
from gpuflow.errors import suggestion

# A bundled workflow reaches its data in the folder above its own.
_IN_PARENT = re.compile(r"\.\./([\w./-]+)")


def bundled_workflows() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, and a checkout beside it.
    folder = next(p / "workflows" for p in (package, package.parent) if (p / "workflows").is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


@click.command()
@click.argument("name", required=False, shell_complete=one_of(bundled_workflows()))
def new(name: str | None) -> None:
    """List the bundled workflows, or copy one here."""
    workflows = bundled_workflows()
    if name is None:
        width = max(map(len, workflows))
        for stem, path in workflows.items():
            title = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
            print(f"{stem:<{width}}  {title}")
        return
    source = workflows.get(name.removesuffix(".yaml"))
    if source is None:
        hint = suggestion(name, workflows) or f"; there are {', '.join(workflows)}"
        leave(Exit.BAD_INPUT, f"error: no bundled workflow is called '{name}'{hint}")
    try:
        _copy(source)
    except FileExistsError:
        leave(Exit.BAD_INPUT, f"error: {source.name} already exists here, and is left as it is")
    except OSError as error:
        leave(Exit.BAD_INPUT, f"error: {source.name} cannot be written here: {error.strerror}")


def _copy(source: Path) -> None:
    """With what it reads, unless that is here already."""
    text = source.read_text(encoding="utf-8")
    with Path(source.name).open("x", encoding="utf-8") as copy:
        copy.write(_IN_PARENT.sub(r"\1", text))
    for needed in map(Path, _IN_PARENT.findall(text)):
        if not needed.exists():
            shutil.copytree(source.parents[1] / needed, needed)
            print(f"Wrote {needed}")
    print(f"Wrote {source.name}. Run it with: gpuflow sweep {source.name}")

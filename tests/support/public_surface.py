"""All that a program, a command line or a workflow file can name.

Run at a release, it prints what `tests/released.json` should then hold.
"""

import inspect
import json

from click.testing import CliRunner

import gpuflow
from gpuflow import analysis, linalg
from gpuflow.cli.main import main


def python_names():
    for module in (gpuflow, linalg, analysis):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if not callable(value):
                continue
            for place, x in enumerate(
                inspect.signature(value).parameters.values() if name != "gpuflow.RunError" else ()
            ):
                position = "" if x.kind is x.KEYWORD_ONLY else f" at {place}"
                default = "" if x.default is x.empty else f"={x.default!r}"
                if not x.name.startswith("_"):
                    yield f"{name}({x.name}{default}){position}"


def commands():
    for name, command in {"": main, **main.commands}.items():
        for parameter in command.params:
            for word in (*parameter.opts, *getattr(parameter.type, "choices", ())):
                yield " ".join(f"gpuflow {name} {word}".split())


def keys():
    def choices(node):
        if isinstance(node, dict):
            yield from node.get("enum", ())
            node = list(node.values())
        for inner in node if isinstance(node, list) else ():
            yield from choices(inner)

    schema = json.loads(CliRunner().invoke(main, ["schema"]).output)
    for model, definition in schema["$defs"].items():
        for key, field in definition["properties"].items():
            default = "" if field.get("default") is None else f"={field['default']}"
            yield f"{model}.{key}{default}"
            yield from (f"{model}.{key}: {choice}" for choice in choices(field))


def public_surface():
    from gpuflow.expr.language import library

    built_ins = [*library.CONSTANTS, *library.FUNCTIONS]
    groups = {
        "python": python_names(),
        "commands": commands(),
        "keys": keys(),
        "built-ins": built_ins,
    }
    return {group: sorted(set(names)) for group, names in groups.items()}


if __name__ == "__main__":
    print(json.dumps(public_surface(), indent=1))

"""What the shell offers for an argument. A wrong value is refused later, with a better message."""

from collections.abc import Callable, Iterable

import click
from click.shell_completion import CompletionItem

Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]


def one_of(names: Iterable[str]) -> Completer:
    return lambda context, parameter, typed: [
        CompletionItem(name) for name in names if name.startswith(typed)
    ]


def a_path(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]

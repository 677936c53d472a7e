"""A workflow as plain data, and where each part of it came from."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow import limits
from gpuflow.errors import Key, WorkflowError, blame
from gpuflow.inputs.paths import usable_path
from gpuflow.inputs.yaml_reader import YamlError, read_yaml


@dataclass
class Document:
    data: Any
    path: Path | None = None
    lines: dict[Key, int] = field(default_factory=dict)
    overrides: dict[Key, str] = field(default_factory=dict)  # the option that set each key
    added: set[Key] = field(default_factory=set)  # overridden keys that the workflow did not have

    @classmethod
    def read(cls, source: str | os.PathLike[str] | Mapping[str, Any]) -> "Document":
        if isinstance(source, Mapping):
            return cls(_plain(source, ()))
        if not isinstance(source, str | os.PathLike):
            raise WorkflowError(f"a workflow is a path or a mapping, not {type(source).__name__}")
        path = usable_path(source)
        document = cls(None, path)
        with document.locating():
            document.data, document.lines = read_yaml(_contents(path))
            if not isinstance(document.data, dict):
                raise WorkflowError(
                    "the file must be a mapping of keys, such as 'workflow: floquet'"
                )
        return document

    @property
    def folder(self) -> Path:
        """What relative paths are relative to."""
        return self.path.absolute().parent if self.path else Path.cwd()

    @property
    def own_path(self) -> tuple[str, ...]:
        """The file, if there is one, among the paths that an output must not overlap."""
        return (str(self.path.resolve()),) if self.path else ()

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Give bad input found in this block its file and line."""
        try:
            yield
        except WorkflowError as error:
            line = error.line if isinstance(error, YamlError) else None
            error._source = error._source or self._place(error._key, line)
            raise

    def _place(self, key: Key, line: int | None) -> str:
        prefixes = [key[:length] for length in range(len(key), -1, -1)]
        if option := next((self.overrides[k] for k in prefixes if k in self.overrides), None):
            return f"{self.path} with {option}" if self.path else option
        line = line or next((self.lines[k] for k in prefixes if k in self.lines), None)
        return "" if self.path is None else f"{self.path}:{line}" if line else str(self.path)

    def override(self, dotted_key: str, value: Any, option: str) -> None:
        """Replace one value, copying what lies above it, which an alias may share."""
        key: list[str | int] = []
        container = self.data
        parts = dotted_key.split(".")
        for depth, part in enumerate(parts, 1):
            name: str | int = part
            if isinstance(container, list) and part.isdecimal() and int(part) < len(container):
                name = int(part)
            elif not part or not isinstance(container, dict):
                self.overrides[*key, part] = option
                raise WorkflowError("the workflow has no such place to set", (*key, part))
            key.append(name)
            if isinstance(container, dict) and container.get(name) is None:
                container[name] = {}
                self.overrides[tuple(key)] = option
                self.added.add(tuple(key))
            if depth == len(parts):
                self.overrides[tuple(key)] = option
                container[name] = _plain(value, tuple(key))
            elif isinstance(container[name], dict | list):
                container[name] = container[name].copy()
            container = container[name]


def parse_assignment(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is YAML."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise WorkflowError(f"--set needs KEY=VALUE, as in sweep.amp.num=500, but got '{text}'")
    with blame(f"--set {key}"):
        return key.strip(), read_yaml(value)[0]


def _contents(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        meant = path.parent / f"{path.stem}.yaml"
        hint = f"; did you mean '{meant}'?" if meant != path and os.path.isfile(meant) else ""
        raise WorkflowError(f"the file cannot be read: {error.strerror}{hint}") from None
    if len(raw) > limits.FILE_BYTES:
        raise WorkflowError(
            f"the file is over the limit of {limits.FILE_BYTES // 2**20} MiB; "
            "keep large matrices in files and use load(...)"
        )
    return raw


def _plain(value: Any, key: Key) -> Any:
    """A copy made of the types that YAML gives, apart from matrices."""
    if len(key) > limits.NESTING:
        raise WorkflowError(f"it is nested deeper than the limit of {limits.NESTING}", key[:1])
    if isinstance(value, Mapping) and not hasattr(value, "data_vars"):  # a Dataset stays one
        return {str(name): _plain(item, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, range):
        if value and len(key) == 2 and key[0] == "sweep":
            return {"start": value[0], "stop": value[-1], "step": value.step}
        return list(value[: limits.LIST_LENGTH + 1])  # one too many is refused later
    if isinstance(value, list | tuple):
        return [_plain(item, (*key, i)) for i, item in enumerate(value)]
    if isinstance(value, np.generic):
        return value.item()
    return os.fspath(value) if isinstance(value, os.PathLike) else value

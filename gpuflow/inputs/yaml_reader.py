"""YAML 1.2 to plain data, remembering the line of every key."""

import math
import re
import warnings
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from gpuflow import limits
from gpuflow.errors import Key, WorkflowError

_QUOTE_HINT = "inside [...] or {...} YAML splits an expression at commas and brackets: quote it"
_INTEGER = re.compile(r"[-+]?[0-9]{1,300}")
_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]{1,200}|0o[0-7]{1,200}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_WORDS_FOR_FLOATS = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}


class YamlError(WorkflowError):
    def __init__(self, cause: str, key: Key = (), line: int = 1) -> None:
        super().__init__(cause, key)
        self.line = line


def read_yaml(source: str | bytes) -> tuple[Any, dict[Key, int]]:
    """Bytes may be UTF-8, or UTF-16 with a byte-order mark."""
    text = source if isinstance(source, str) else source.decode(errors="replace")  # for hints
    try:
        with warnings.catch_warnings(action="ignore"):
            builder = _Builder(YAML(typ="safe", pure=True).parse(source))
            return builder.document(), builder.lines
    except MarkedYAMLError as error:
        raise _explain(error, text) from None
    except ReaderError as error:
        cause = f"{str(error).splitlines()[0]}; save the file as UTF-8 text"
        raise YamlError(cause, (), text[: error.position].count("\n") + 1) from None


def _explain(error: MarkedYAMLError, text: str) -> YamlError:
    context, problem = error.context or "", error.problem or ""
    unclosed = "stream end" in problem or "end of stream" in problem or "simple key" in context
    mark = error.context_mark if unclosed and error.context_mark else error.problem_mark
    line = mark.line + 1 if mark else 1
    hint = ""
    if odd := re.search(r"[^\S \t\r\n]", "".join(text.split("\n")[max(0, line - 2) : line])):
        hint = f"; here or on the line before, {odd[0]!r} stands for a plain space"
    elif "\\t" in problem:
        hint = "; indent with spaces, not tabs"
    elif "flow" in context and unclosed:
        hint = "; a [ or { is not closed"
    elif "flow" in context:
        opened = error.context_mark.line + 1
        question = f"; is the bracket on line {opened} closed?"
        hint = f"; {_QUOTE_HINT}" if opened == line else question
    elif re.search(r":\s+[\[{'\"].*[\]}'\"]\s*\S", "".join(text.splitlines()[line - 1 : line])):
        hint = "; quote an expression that starts with a bracket"
    return YamlError(f"not valid YAML: {problem}{hint}", (), line)


class _Builder:
    """Works from the parser's events, so that no tag can construct an object."""

    def __init__(self, stream: Any) -> None:
        self._events = iter(stream)
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0
        self.lines: dict[Key, int] = {}

    def document(self) -> Any:
        next(self._events)
        if isinstance(next(self._events), events.StreamEndEvent):
            return None
        data = self._value(next(self._events), (), in_flow=False)
        next(self._events)
        if not isinstance(event := next(self._events), events.StreamEndEvent):
            raise _error(event, (), "the file holds more than one YAML document")
        return data

    def _value(self, event: Any, key: Key, in_flow: bool) -> Any:
        self.lines.setdefault(key, event.start_mark.line + 1)
        before = self._count
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise _error(event, key, f"*{event.anchor} names no earlier anchor")
            value, size = self._anchors[event.anchor]
            self._tally(event, key, size)
            return value
        self._tally(event, key, 1)
        if event.tag not in (None, "!"):
            raise _error(event, key, f"YAML tags such as {event.tag} are not supported")
        if len(key) > limits.NESTING:
            raise _error(event, key[:1], f"it is nested deeper than the limit of {limits.NESTING}")
        if isinstance(event, events.ScalarEvent):
            value = _scalar(event, key, in_flow)
        elif isinstance(event, events.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), events.SequenceEndEvent):
                value.append(self._value(item, (*key, len(value)), bool(event.flow_style)))
        else:
            value = self._mapping(key, bool(event.flow_style))
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _mapping(self, key: Key, in_flow: bool) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            if not isinstance(event, events.ScalarEvent):
                raise _error(event, key, "a key must be a plain name")
            inner = (*key, event.value)
            if event.value in mapping:
                raise _error(
                    event, inner, f"the key is repeated; it is on line {self.lines[inner]} too"
                )
            self.lines[inner] = event.start_mark.line + 1
            mapping[event.value] = self._value(next(self._events), inner, in_flow)
        return mapping

    def _tally(self, event: Any, key: Key, values: int) -> None:
        self._count += values
        if self._count > limits.FILE_VALUES:
            raise _error(
                event, key, f"the file has more values than the limit of {limits.FILE_VALUES:,}"
            )


def _error(event: Any, key: Key, cause: str) -> YamlError:
    return YamlError(cause, key, event.start_mark.line + 1)


def _scalar(event: Any, key: Key, in_flow: bool) -> Any:
    text = event.value
    if event.style:
        return text
    if in_flow and text.count("(") > text.count(")"):
        raise _error(event, key, f"'{text}' ends inside its parentheses; {_QUOTE_HINT}")
    if _INTEGER.fullmatch(text):
        return int(text)
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if text in (text.lower(), text.capitalize(), text.upper()) and text.lower() in _WORDS:
        return _WORDS[text.lower()]
    return _WORDS_FOR_FLOATS.get(text.lower(), text)

"""YAML 1.2 to plain data, remembering the line of every key."""

import math
import re
import warnings
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from gpuflow import limits
from gpuflow.errors import Key, WorkflowError

_QUOTE_HINT = "inside [...] or {...} YAML splits an expression at commas and brackets: quote it"
_TOO_DEEP = f"it is nested deeper than the limit of {limits.NESTING}"
_IMPLIED_TAG = re.compile(r"tag:yaml\.org,2002:\w+")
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
            root, builder = YAML(typ="safe", pure=True).compose(source), _Builder()
        return root and builder.value(root, (), in_flow=False), builder.lines
    except RecursionError:
        raise YamlError(_TOO_DEEP) from None
    except MarkedYAMLError as error:
        raise _explain(error, text) from None
    except ReaderError as error:
        cause = f"{str(error).splitlines()[0]}; save the file as UTF-8 text"
        raise YamlError(cause, (), text[: error.position].count("\n") + 1) from None


def _explain(error: MarkedYAMLError, text: str) -> YamlError:
    context, problem = error.context or "", error.problem or ""
    problem = problem.replace("but found another", "the file holds more than one YAML")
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
    """Works from the parser's nodes, so that no tag can construct an object."""

    def __init__(self) -> None:
        self._count = 0  # an alias counts for all that it stands for
        self.lines: dict[Key, int] = {}

    def value(self, node: Node, key: Key, in_flow: bool) -> Any:
        self.lines.setdefault(key, node.start_mark.line + 1)
        self._count += 1
        if self._count > limits.FILE_VALUES:
            cause = f"the file has more values than the limit of {limits.FILE_VALUES:,}"
            raise YamlError(cause, key[:2], self.lines[key[:2]])
        if node.ctag.handle is not None or not _IMPLIED_TAG.fullmatch(str(node.tag)):
            raise _error(node, key, f"YAML tags such as {node.tag} are not supported")
        if len(key) > limits.NESTING:
            raise _error(node, key[:1], _TOO_DEEP)
        if isinstance(node, ScalarNode):
            return _scalar(node, key, in_flow)
        in_flow = bool(node.flow_style)  # type: ignore[attr-defined]
        if not isinstance(node, MappingNode):
            return [self.value(x, (*key, k), in_flow) for k, x in enumerate(node.value)]
        mapping: dict[str, Any] = {}
        for name, item in node.value:
            if not isinstance(name, ScalarNode):
                raise _error(name, key, "a key must be a plain name")
            if (inner := (*key, name.value)) in self.lines:
                raise _error(
                    name, inner, f"the key is repeated; it is on line {self.lines[inner]} too"
                )
            self.lines[inner] = name.start_mark.line + 1
            mapping[name.value] = self.value(item, inner, in_flow)
        return mapping


def _error(node: Node, key: Key, cause: str) -> YamlError:
    return YamlError(cause, key, node.start_mark.line + 1)


def _scalar(node: ScalarNode, key: Key, in_flow: bool) -> Any:
    text = node.value
    if node.style:
        return text
    if in_flow and text.count("(") > text.count(")"):
        raise _error(node, key, f"'{text}' ends inside its parentheses; {_QUOTE_HINT}")
    if _INTEGER.fullmatch(text):
        return int(text)
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    if text in (text.lower(), text.capitalize(), text.upper()) and text.lower() in _WORDS:
        return _WORDS[text.lower()]
    return _WORDS_FOR_FLOATS.get(text.lower(), text)

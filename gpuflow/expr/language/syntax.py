"""Text to syntax tree. Nothing here, or anywhere else, hands a user's text to Python."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gpuflow import limits
from gpuflow.errors import WorkflowError

Kind = Literal[
    "number",  # value: float or complex
    "text",  # value: str
    "given",  # value: an array handed over from Python
    "name",  # value: str
    "call",  # value: the function's name; children: arguments
    "index",  # children: the table, then indices
    "list",  # children: entries; a loop among them gives an entry for each pass
    "loop",  # value: the variable; children: what it runs over, the body
    "sum",  # value: "+" or "-" for each child
    "product",  # value: "*", "/", "//" or "%" for each child
    "power",  # children: base, exponent
    "comparison",  # value: the symbols between the children
    "not",  # children: the condition
    "and",  # children: the operands
    "or",
    "choice",  # children: the condition, the value if it holds, the value otherwise
    "filter",  # only as the body of a loop; children: the condition, the body
]


@dataclass(frozen=True, eq=False)
class Syntax:
    kind: Kind
    value: Any = None
    children: tuple["Syntax", ...] = ()
    factors: tuple[int, ...] = ()  # the sizes of a given matrix's tensor factors, if it has any
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        depth = 1 + max((child.depth for child in self.children), default=0)
        _check_nesting(depth)
        object.__setattr__(self, "depth", depth)

    def free_names(self) -> set[str]:
        """The names, of functions too, that the expression does not bind itself."""
        found = [child.free_names() for child in self.children]
        if self.kind == "loop":
            found[1].discard(self.value)
        if self.kind in ("name", "call"):
            found.append({self.value})
        return set().union(*found)


def _check_nesting(depth: int) -> None:
    if depth > limits.NESTING:
        raise WorkflowError(f"the expression is nested deeper than the limit of {limits.NESTING}")


KEYWORDS = ("if", "else", "and", "or", "not", "for")


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?[jJ]?)
      | (?P<text>"[^"]*"|'[^']*')
      | (?P<symbol>\*\*|//|[<>=!]=|[-+*/%^@()\[\],<>])
      | (?P<name>[^\s\-+*/%^@()\[\],"'.=<>!&|:;{}]+)
      | (?P<other>\S)""",
    re.VERBOSE,
)


def _tokens(text: str) -> Iterator[_Token]:
    for match in _TOKEN.finditer(text):
        kind, word = str(match.lastgroup), match.group()
        if kind == "name" and not word.isidentifier():
            stray = next((c for c in word if not f"_{c}".isidentifier()), word[0])
            yield _Token("other", stray, match.start() + word.index(stray))
        else:
            yield _Token("keyword" if word in KEYWORDS else kind, word, match.start())
    yield _Token("end", "", len(text))


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = _tokens(text)
        self._next = next(self._tokens)
        self._depth = 0

    def whole(self) -> Syntax:
        tree = self._choice()
        if self._next.kind != "end":
            raise self._unexpected("an operator such as *")
        return tree

    def _advance(self) -> _Token:
        token, self._next = self._next, next(self._tokens, self._next)
        return token

    def _accept(self, *words: str) -> str:
        return self._advance().text if self._next.text in words else ""

    def _expect(self, word: str) -> None:
        if not self._accept(word):
            raise self._unexpected(f"'{word}'")

    def _unexpected(self, wanted: str) -> WorkflowError:
        kind, word, start = self._next
        if kind == "end":
            return WorkflowError(f"the expression ends where {wanted} should follow")
        before = self._text[max(0, start - 30) : start].strip()
        where = f"after '{before}'" if before else "at the start"
        return WorkflowError(f"expected {wanted} {where}, but found '{word[:30]}'")

    def _choice(self) -> Syntax:
        options, value = [], self._condition()
        while self._accept("if"):
            options.append((self._condition(), value))
            self._expect("else")
            value = self._condition()
        for condition, earlier in reversed(options):
            value = Syntax("choice", None, (condition, earlier, value))
        return value

    def _condition(self) -> Syntax:
        alternatives = [[self._comparison()]]
        while word := self._accept("and", "or"):
            if word == "or":
                alternatives.append([])
            alternatives[-1].append(self._comparison())
        return _joined("or", [_joined("and", operands) for operands in alternatives])

    def _comparison(self) -> Syntax:
        negations = 0
        while self._accept("not"):
            negations += 1
        symbols, sides = [], [self._sum()]
        while symbol := self._accept("<", "<=", ">", ">=", "==", "!="):
            symbols.append(symbol)
            sides.append(self._sum())
        tree = Syntax("comparison", tuple(symbols), tuple(sides)) if symbols else sides[0]
        for _ in range(negations):
            tree = Syntax("not", None, (tree,))
        return tree

    def _sum(self) -> Syntax:
        signs, terms = ["+"], [self._product()]
        while sign := self._accept("+", "-"):
            signs.append(sign)
            terms.append(self._product())
        return Syntax("sum", tuple(signs), tuple(terms)) if len(terms) > 1 else terms[0]

    def _product(self) -> Syntax:
        symbols, factors = ["*"], [self._factor()]
        while symbol := self._accept("*", "@", "/", "//", "%"):
            symbols.append("*" if symbol == "@" else symbol)
            factors.append(self._factor())
        return Syntax("product", tuple(symbols), tuple(factors)) if len(factors) > 1 else factors[0]

    def _factor(self) -> Syntax:
        self._depth += 1
        _check_nesting(self._depth)
        if sign := self._accept("+", "-"):
            tree = Syntax("sum", (sign,), (self._factor(),))
        else:
            tree = self._atom()
            while self._accept("["):
                tree = Syntax("index", None, (tree, *self._entries("]")))
            if self._accept("**", "^"):
                tree = Syntax("power", None, (tree, self._factor()))
        self._depth -= 1
        return tree

    def _atom(self) -> Syntax:
        if self._accept("("):
            inner = self._choice()
            self._expect(")")
            return inner
        if self._accept("["):
            return Syntax("list", None, self._entries("]"))
        if self._next.kind not in ("number", "text", "name"):
            raise self._unexpected("a number, a name or '('")
        kind, word, _ = self._advance()
        if kind == "number":
            return Syntax("number", complex(word) if word[-1] in "jJ" else float(word))
        if kind == "text":
            return Syntax("text", word[1:-1])
        if self._accept("("):
            return Syntax("call", word, self._entries(")"))
        return Syntax("name", word)

    def _entries(self, closing: str) -> tuple[Syntax, ...]:
        entries = []
        while not self._accept(closing):
            entry = self._choice()
            entries.append(self._loop(entry) if self._next.text == "for" else entry)
            if not self._accept(","):
                self._expect(closing)
                break
        return tuple(entries)

    def _loop(self, body: Syntax) -> Syntax:
        clauses = []
        while word := self._accept("for", "if"):
            variable = None
            if word == "for":
                if self._next.kind != "name":
                    raise self._unexpected("a name")
                variable = self._advance().text
                self._expect("in")
            clauses.append((variable, self._condition()))
        for variable, clause in reversed(clauses):
            body = Syntax("loop" if variable else "filter", variable, (clause, body))
        return body


def _joined(kind: Kind, operands: list[Syntax]) -> Syntax:
    return Syntax(kind, None, tuple(operands)) if len(operands) > 1 else operands[0]


def parse(text: str) -> Syntax:
    return _Parser(text).whole()

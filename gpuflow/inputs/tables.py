"""An axis with a point for each row of a table, from a CSV file, a DataFrame or arrays."""

import io
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from gpuflow import limits
from gpuflow.errors import WorkflowError, blame, listed, suggestion
from gpuflow.inputs.files import fingerprint
from gpuflow.inputs.paths import filesystem_of, resolve
from gpuflow.inputs.settings import Settings, SweepSettings, TableAxis, shown

if TYPE_CHECKING:
    from pandas import DataFrame, Series

S = TypeVar("S", bound=Settings)
# A spreadsheet's #N/A is a cell, and so is the # of "run #3". pandas would cut the row at either.
_COMMENT = re.compile(r'^[ \t]*"?#(?![A-Z/0]+[!?]|N/A).*\n?|[ \t]+#[ \t][^"\n]*$', re.MULTILINE)
_NUMBER = re.compile(r"\s*[+-]?((\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf(inity)?)\s*", re.I | re.ASCII)
_COMMA_IN_A_NUMBER = re.compile(r"[+-]?[\d.]*\d,\d[\d.,]*(e[+-]?\d+)?", re.IGNORECASE)
_UNNAMED = re.compile(r"Unnamed: \d+|")
_TOTAL = re.compile(r"(grand )?totals?:?|sum|mean|average", re.IGNORECASE)
_TITLE = "a title or a note above the header must start with #"


class Rows:
    """A table that has been read. A cell that holds no finite number is NaN among the `numbers`."""

    def __init__(
        self, written: TableAxis, columns: Mapping[str, "Series"], path: str | None
    ) -> None:
        self.path, self.count = path, len(next(iter(columns.values())))
        self.headers = {name: str(x.name) for name, x in columns.items()}
        self.numbers: dict[str, np.ndarray] = {}
        self.texts: dict[str, np.ndarray] = {}
        self.why_no_numbers: dict[str, str] = {}
        self.with_commas: set[str] = set()
        self.whole = {name for name, x in columns.items() if x.dtype.kind in "iu"}  # as written
        for name, cells in columns.items():
            self._add(name, cells)
        table = written.table if path else f"<table of {self.count} rows>"
        self.recorded = {"table": table, "columns": self.headers}

    def _add(self, name: str, cells: "Series") -> None:
        if cells.dtype.kind in "biuf":
            numbers = cells.to_numpy(float, na_value=math.nan)
        else:
            texts = cells.astype(str).str.strip().where(cells.notna(), "")
            numbers = numbers_in(texts.str.replace("\N{MINUS SIGN}", "-").tolist())
            others = texts[np.isnan(numbers) & (texts != "")]
            if len(commas := others[others.str.fullmatch(_COMMA_IN_A_NUMBER)]):
                cause = f"has a comma in '{commas.iloc[0]}'; save it with decimal points"
                self.why_no_numbers[name] = cause
                self.with_commas.add(name)
            elif np.isnan(numbers).all() and len(others):
                self.why_no_numbers[name] = f"holds text, such as {shown(others.iloc[0])}"
            if len(commas) or len(others) > np.isfinite(numbers).sum():
                self.texts[name] = texts.to_numpy(str)
        if name not in self.why_no_numbers:
            self.numbers[name] = np.where(np.isfinite(numbers), numbers, math.nan)

    def without_gaps(self, name: str) -> np.ndarray:
        """A column in which a row with no number has its neighbour's, so that it can be planned."""
        values = self.numbers[name]
        is_known = ~np.isnan(values)
        source = np.maximum.accumulate(np.where(is_known, np.arange(self.count), is_known.argmax()))
        return values if is_known.all() else np.nan_to_num(values[source], nan=1.0)

    def fingerprints(self) -> dict[str, str]:
        return {name: fingerprint(x) for name, x in (self.texts | self.numbers).items()}


def numbers_in(texts: Iterable[str]) -> np.ndarray:
    """NaN for any text that is no number. `pandas.to_numeric` drops digits before pandas 3.1."""
    return np.array([float(x) if _NUMBER.fullmatch(x) else math.nan for x in texts])


def with_tables_read(settings: S, folder: Path) -> S:
    """With `Rows` in place of each `TableAxis` among the axes."""
    if not isinstance(settings, SweepSettings):
        return settings
    sweep: dict[str, Any] = dict(settings.sweep)
    for name, written in sweep.items():
        if isinstance(written, TableAxis):
            with blame("sweep", name, "table"):
                path = resolve(written.table, folder) if isinstance(written.table, str) else None
                frame = _tidy(_from_python(written.table) if path is None else _from_file(path))
                sweep[name] = Rows(written, _chosen(frame, written.columns, name), path)
                if path is not None:
                    _require_only_points(sweep[name], frame)
    return settings.model_copy(update={"sweep": sweep})


def _from_python(table: Any) -> "DataFrame":
    import pandas

    if not isinstance(table, pandas.DataFrame | Mapping):
        cause = f"must be a path, a DataFrame or a mapping of columns, but is {shown(table)}"
        raise WorkflowError(cause)
    try:
        frame = pandas.DataFrame(table)
    except (ValueError, TypeError) as error:
        raise WorkflowError(f"its columns must be flat lists of one length: {error}") from None
    return frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)


def _from_file(path: str) -> "DataFrame":
    import pandas

    # Before 3.1 pandas reads only 17 digits unless it is told, and counts leading zeros among them.
    is_exact = tuple(map(int, pandas.__version__.split(".")[:2])) >= (3, 1)
    try:
        filesystem, place = filesystem_of(path)
        text = filesystem.read_text(place, "utf-8-sig")
        text = re.sub(r"\A[,;\s]*\n", "", _COMMENT.sub("", text) if "#" in text else text)
        header = text.partition("\n")[0]
        with warnings.catch_warnings(action="error", category=pandas.errors.ParserWarning):
            frame = pandas.read_csv(
                io.BytesIO(text.encode()),
                sep=max(",;\t", key=re.sub(r'"[^"]*"', "", header).count),
                index_col=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
                **({} if is_exact else {"float_precision": "round_trip"}),
            )
    except OSError as error:
        raise WorkflowError(f"{path} cannot be read: {error.strerror or error}") from None
    except UnicodeError:
        raise WorkflowError(f"{path} is not text in UTF-8; save it as CSV in UTF-8") from None
    except pandas.errors.EmptyDataError:
        raise WorkflowError(f"{path} is empty") from None
    except (pandas.errors.ParserError, pandas.errors.ParserWarning):
        raise WorkflowError(
            f"a row of {path} has more cells than the header {shown(header)}, or a quote is "
            f"not closed; numbers need decimal points, and {_TITLE}"
        ) from None
    _require_names(frame.dropna(axis=1, how="all").columns, header)
    return frame


def _require_names(headers: Any, line: str) -> None:
    if len(headers) and not np.isnan(numbers_in(headers)).any():
        cause = f"the first row must name the columns, with no # before it, but is {shown(line)}"
        raise WorkflowError(cause)
    # pandas and R give no name to a first column that holds the rows' own names.
    if any(map(_UNNAMED.fullmatch, headers[1:])):
        raise WorkflowError(f"a column has no name in the header {shown(line)}; {_TITLE}")
    # pandas calls the second of two equal names "A.1".
    for name in (x.removesuffix(".1") for x in headers if x.endswith(".1") and x not in line):
        raise WorkflowError(f"two columns are called {shown(name)}")


def _tidy(frame: "DataFrame") -> "DataFrame":
    frame = frame.rename(columns=lambda header: str(header).strip()).dropna(how="all")
    frame = frame.loc[:, [not _UNNAMED.fullmatch(x) for x in frame.columns]]
    for header in frame.columns[frame.columns.duplicated()]:
        raise WorkflowError(f"two columns are called {shown(header)}")
    if frame.empty:
        raise WorkflowError("the table has no rows")
    limits.require_within(len(frame), limits.AXIS_LENGTH, f"{len(frame):,} rows are")
    return frame


def _chosen(
    frame: "DataFrame", columns: Mapping[str, str] | None, axis: str
) -> dict[str, "Series"]:
    """By their names in expressions. Unless it is given, that of "f (GHz)" is f_GHz."""
    if not columns:
        names = ["_".join(re.findall(r"[^\W_]+", x)) for x in frame.columns]
        names = [x if x.isidentifier() else f"column_{x}" for x in names]
        names = [x if x.isidentifier() else y for x, y in zip(frame.columns, names, strict=True)]
        for name in (x for x, count in Counter(names).items() if count > 1):
            raise WorkflowError(f"two columns would be called {name}; name them under columns")
        columns = dict(zip(names, frame.columns, strict=True))
    for name, header in columns.items():
        if header.strip() not in frame.columns:
            known = f"; it has {listed(map(shown, frame.columns[:20]))}, and {_TITLE}"
            hint = suggestion(header, frame.columns) or known
            cause = f"the table has no column {shown(header)}{hint}"
            raise WorkflowError(cause, ("sweep", axis, "columns", name))
    return {name: frame[header.strip()] for name, header in columns.items()}


def _require_only_points(rows: Rows, frame: "DataFrame") -> None:
    if len(frame.columns) == 1 and not rows.numbers and len(frame.columns[0].split()) > 1:
        cause = "it has a single column of text; cells need commas, semicolons or tabs between them"
        raise WorkflowError(cause)
    for label in filter(_TOTAL.fullmatch, map(str, frame.iloc[-1])):
        raise WorkflowError(f"its last row, {shown(label)}, is no point; start that row with #")
    first = [frame[rows.headers[name]].iloc[0] for name in rows.numbers]
    words = {x for x in first if isinstance(x, str) and np.isnan(numbers_in([x])[0])}
    if len(words) == len(first) > 1:
        raise WorkflowError(
            f"the row under the header holds the text {listed(map(shown, first))}; "
            f"a row of units, like a title above the header, must start with #"
        )

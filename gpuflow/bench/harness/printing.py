"""A benchmark's findings as text and as a picture."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpuflow.bench.harness.table import Comparison, Row

_UNITS = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))


def seconds_text(seconds: float) -> str:
    unit, name = next((pair for pair in _UNITS if seconds >= pair[0]), _UNITS[-1])
    return f"{number_text(seconds / unit)} {name}"


def number_text(value: float) -> str:
    """Three digits, or all of a count."""
    if value % 1 == 0:
        return f"{value:,.0f}"
    return f"{float(f'{value:.3g}'):,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def hardware_text(hardware: Mapping[str, Any]) -> str:
    gpus = ", ".join(hardware["gpus"]) or "no GPU"
    versions = ", ".join(f"{name} {version}" for name, version in hardware["versions"].items())
    return f"{hardware['cores']} cores of {hardware['cpu']}; {gpus}\n{versions}"


def _cells(row: Row, first: float | None) -> dict[str, str]:
    cells = {"Arm": row.arm, "Threads": str(row.threads), "Runs": str(row.runs), "Median": "wrong"}
    if row.seconds is not None and row.slowest is not None and row.fastest is not None:
        cells["Median"] = seconds_text(row.seconds)
        cells["Spread"] = f"{(row.slowest - row.fastest) / row.seconds:.0%}" if row.runs > 1 else ""
        cells["x first"] = number_text(row.seconds / first) if first else ""
    return cells | {name: number_text(value) for name, value in row.figures.items()}


def case_text(case: Comparison) -> str:
    table = [_cells(row, case.rows[0].seconds) for row in case.rows]
    names = [*dict.fromkeys(name for cells in table for name in cells), "Error"]
    for cells, row in zip(table, case.rows, strict=True):
        cells["Error"] = "NaN" if row.error is None else f"{row.error:.0e}" if row.error else "0"
    lines = [names, *([cells.get(name, "") for name in names] for cells in table)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    texts = [
        "  ".join(
            [line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:]), remark]
        ).rstrip()
        for line, remark in zip(lines, ["", *(row.remark for row in case.rows)], strict=True)
    ]
    return "\n  ".join([case.title, *(texts if table else []), *case.findings])


def save_picture(cases: list[Comparison], title: str, path: Path) -> None:
    """Curves if the cases differ only in a number of elements, and else bars for each case."""
    from matplotlib.figure import Figure

    timed = [(case.title, [x for x in case.rows if x.seconds is not None]) for case in cases]
    timed = [(name, rows) for name, rows in timed if rows]
    rows = [row for _, own in timed for row in own]
    figure = Figure(figsize=(9, 5), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    if rows and all("Elements" in row.figures for row in rows):
        axes = figure.subplots()
        for arm in dict.fromkeys(row.arm for row in rows):
            points = [(row.figures["Elements"], row.seconds) for row in rows if row.arm == arm]
            axes.loglog(*zip(*points, strict=True), marker=".", label=arm)
        axes.set(xlabel="elements", ylabel="seconds")
        axes.legend()
    elif rows:
        figure.set_size_inches(9, 1 + 0.25 * len(rows) + 0.75 * len(timed))
        heights = [len(own) for _, own in timed]
        panels = figure.subplots(len(timed), 1, squeeze=False, height_ratios=heights)[:, 0]
        for axes, (name, own) in zip(panels, timed, strict=True):
            medians = [row.seconds or math.nan for row in own]
            colours = ["#31688e" if row.arm.startswith("gpuflow") else "0.65" for row in own]
            arms = [x.arm for x in own]
            bars = axes.barh(range(len(own)), medians, color=colours, tick_label=arms)
            axes.bar_label(bars, list(map(seconds_text, medians)), padding=3, fontsize="small")
            axes.set(xscale="log", xlim=(min(medians) / 3, max(medians) * 4))
            axes.set_title(name, loc="left", fontsize="medium")
            axes.tick_params(axis="x", which="minor", labelbottom=False)
            axes.invert_yaxis()
        panels[-1].set_xlabel("seconds")
    figure.savefig(path, dpi=130)

"""The functions of time in an operator: on arrays, on intervals, and as CUDA C."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.kernels import address_of
from gpuflow.expr import real, waveforms
from gpuflow.expr.intervals import Interval, enclose
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, TIME, ZERO, Real

_MOST_TONES = 512
_C_NAMES = {"abs": "fabs", "power": "pow", "arcsin": "asin", "arccos": "acos", "arctan": "atan"}
_NOT_IN_C = {"besselj", "lookup", "remainder", "whole_within"}  # no function of the time has these
_C_SYMBOLS = {"add": " + ", "multiply": " * ", "divide": " / "}


class Drives:
    """Functions f_j(t, point), split into inputs that need only the point and steps that need t."""

    def __init__(self, functions: Sequence[Real]) -> None:
        self.functions = tuple(functions)
        self.steps = [node for node in real.walk(functions) if node.timed and node != TIME]
        arguments = (arg for node in self.steps for arg in node.args if not arg.timed)
        self._inputs = list(dict.fromkeys(arguments))
        self.waveforms = [node for node in self.steps if node.op == "waveform"]

    def __len__(self) -> int:
        return len(self.functions)

    def inputs(self, points: Points) -> Array:
        """An array (inputs, points), for `values`, `bounds` and the CUDA code."""
        table = points.backend.xp.empty((len(self._inputs), len(points)))
        for row, node in enumerate(self._inputs):
            table[row] = points.value(node)
        return table

    def values(self, inputs: Array, time: Array, xp: ArrayModule) -> list[Array]:
        """Each function at times whose last dimension runs over the points."""
        found = self.node_values(inputs, time, xp)
        return [found[function] for function in self.functions]

    def node_values(self, inputs: Array, time: Array, xp: ArrayModule) -> dict[Real, Array]:
        return self.run(inputs, time, lambda node, args: real.compute(node.op, node.data, args, xp))

    def bounds(self, inputs: Array, time: Interval, xp: ArrayModule) -> dict[Real, Interval]:
        """Bounds on every node over one interval of time for each point."""
        exact = [(row, row) for row in inputs]
        return self.run(exact, time, lambda node, args: enclose(node.op, node.data, args, xp))

    def run(
        self, inputs: Any, time: Any, operation: Callable[[Real, list[Any]], Any]
    ) -> dict[Real, Any]:
        """Apply `operation` to each step and what it gave for that step's arguments."""
        found = {TIME: time, **dict(zip(self._inputs, inputs, strict=True))}
        for node in self.steps:
            found[node] = operation(node, [found[arg] for arg in node.args])
        return found

    @property
    def has_cuda(self) -> bool:
        return _NOT_IN_C.isdisjoint(node.op for node in self.steps)

    def cuda_macros(self) -> dict[str, Any]:
        """For a kernel that includes `drives.cuh`."""
        sizes = {"DRIVES": len(self), "INPUTS": len(self._inputs) + len(self.waveforms)}
        constants = {"REAL_WITHIN": real.REAL_WITHIN, "NUDGE": waveforms.NUDGE}
        return sizes | constants | {"DRIVE_CODE": self._cuda()}

    def cuda_inputs(self, inputs: Array, xp: ArrayModule) -> Array:
        """(points, INPUTS): the inputs, and then the address of each waveform's table."""
        table = xp.empty((inputs.shape[1], len(inputs) + len(self.waveforms)))
        table[:, : len(inputs)] = inputs.T
        for column, node in enumerate(self.waveforms, len(inputs)):
            table.view("i8")[:, column] = address_of(node.data.table(xp))
        return table

    def _cuda(self) -> str:
        """Statements that fill `f[j]` from `t` and `input[i]`. They hold no text of the user's."""
        names = {TIME: "t", **{node: f"input[{i}]" for i, node in enumerate(self._inputs)}}
        lines = []
        for number, node in enumerate(self.steps):
            args = [names[arg] for arg in node.args]
            if node.op in _C_SYMBOLS:
                code = _C_SYMBOLS[node.op].join(args)
            elif node.op == "raise":
                power = f"pow({args[0]}, {node.data}.0)"
                code = f"{args[0]} * {args[0]}" if node.data == 2 else power
            elif node.op == "waveform":
                table = f"input[{len(self._inputs) + self.waveforms.index(node)}]"
                code = f"waveform<{node.data.cells}, {node.data.terms}>({table}, {', '.join(args)})"
            else:
                code = f"{_C_NAMES.get(node.op, node.op)}({', '.join(args)})"
            names[node] = f"v{number}"
            lines.append(f"const double v{number} = {code};")
        lines += [f"f[{j}] = {names[function]};" for j, function in enumerate(self.functions)]
        return " ".join(lines)

    @cached_property
    def slopes(self) -> dict[Real, Real]:
        """For each node of the form a t + b, its a."""
        slopes: dict[Real, Real] = {TIME: ONE}
        for node in self.steps:
            timed = [arg for arg in node.args if arg.timed]
            if all(arg in slopes for arg in timed):
                if node.op == "add":
                    slopes[node] = real.add(*(slopes[arg] for arg in timed))
                elif node.op == "multiply" and len(timed) == 1:
                    slopes[node] = real.multiply(*(slopes.get(arg, arg) for arg in node.args))
        return slopes

    @cached_property
    def even_waveforms(self) -> list[Real]:
        """Those whose knots come at evenly spaced times, and so need not be searched for."""
        return [node for node in self.waveforms if node.args[0] in self.slopes]

    @cached_property
    def _band(self) -> "_Band | None":
        bands: dict[Real, _Band] = {}
        for node in self.steps:
            timed = [arg for arg in node.args if arg.timed]
            if node.op in ("sin", "cos") and timed[0] in self.slopes:
                bands[node] = _Band(real.apply("abs", self.slopes[timed[0]]), 1)
            elif all(arg in bands for arg in timed) and node.op in ("add", "multiply", "raise"):
                bands[node] = _combined(node.op, node.data, [bands[arg] for arg in timed])
        if not all(function in bands for function in self.functions):
            return None
        whole = _combined("add", None, [_Band(ZERO, 0), *(bands[f] for f in self.functions)])
        return whole if whole.tones <= _MOST_TONES else None

    @property
    def bandwidth(self) -> Real | None:
        """The highest angular frequency, if the functions are modest sums of sines of a t + b."""
        return self._band.highest if self._band else None

    @property
    def tones(self) -> int:
        """With a bandwidth, at most how many sines. So many can make a pulse 1/tones wide."""
        return self._band.tones if self._band else 0


class _Band(NamedTuple):
    highest: Real
    tones: int


def _combined(op: str, power: Any, bands: list[_Band]) -> _Band:
    rates, tones = [band.highest for band in bands], [band.tones for band in bands]
    if op == "add":
        return _Band(real.extreme("maximum", rates), sum(tones))
    if op == "multiply":
        count = math.prod(2 * n + 1 for n in tones) // 2
        return _Band(real.add(*rates), min(count, _MOST_TONES + 1))
    count = power if tones == [1] else (2 * tones[0] + 1) ** min(power, 10) // 2
    return _Band(real.multiply(real.constant(power), rates[0]), min(count, _MOST_TONES + 1))

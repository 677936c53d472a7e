"""The functions of time in an operator: on arrays, on intervals, and as CUDA C."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from gpuflow.backends.base import Array, ArrayModule
from gpuflow.backends.kernels import address_of
from gpuflow.expr import real, waveforms
from gpuflow.expr.grid import FREE
from gpuflow.expr.intervals import Interval, enclose
from gpuflow.expr.points import Points
from gpuflow.expr.real import ONE, TIME, ZERO, Real

_MOST_TONES = 512
_IMAGINARY_STEP = 1e-20
_C_NAMES = {"abs": "fabs", "power": "pow", "arcsin": "asin", "arccos": "acos", "arctan": "atan"}
_NOT_IN_C = {"besselj", "lookup", "remainder", "whole_within"}  # no function of the time has these
_C_SYMBOLS = {"add": " + ", "multiply": " * ", "divide": " / "}


class Drives:
    """Functions f_j(t, point), split into inputs that need only the point and steps that need t."""

    def __init__(self, functions: Sequence[Real]) -> None:
        self.functions = tuple(functions)
        self.steps = [node for node in real.walk(functions) if node.timed and node != TIME]
        arguments = (arg for node in self.steps for arg in node.args if not arg.timed)
        # The rows of each in the table of inputs. A waveform's own pieces take several.
        self._inputs: dict[Real, int | slice] = {}
        self._rows = 0
        for node in dict.fromkeys(arguments):
            length = node.data[1] if node.op == "column" else 0
            self._inputs[node] = slice(self._rows, self._rows + length) if length else self._rows
            self._rows += length or 1
        self.waveforms = [node for node in self.steps if node.op == "waveform"]

    def __len__(self) -> int:
        return len(self.functions)

    def inputs(self, points: Points) -> Array:
        """An array (inputs, points), for `values`, `bounds` and the CUDA code."""
        table = points.backend.xp.empty((self._rows, len(points)))
        for node, row in self._inputs.items():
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
        return self.run(inputs, time, lambda node, args: enclose(node.op, node.data, args, xp))

    def run(
        self, inputs: Any, time: Any, operation: Callable[[Real, list[Any]], Any]
    ) -> dict[Real, Any]:
        """Apply `operation` to each step and what it gave for that step's arguments.

        If the time is an interval, each input becomes one too.
        """
        found = {TIME: time}
        for node, row in self._inputs.items():
            found[node] = (inputs[row],) * 2 if isinstance(time, tuple) else inputs[row]
        for node in self.steps:
            found[node] = operation(node, [found[arg] for arg in node.args])
        return found

    def pulled_back(
        self, inputs: np.ndarray, time: np.ndarray, gradients: Sequence[np.ndarray], count: int
    ) -> np.ndarray:
        """From so many gradients (count, ..., points) in each function's values at these times.

        Returns those in the inputs, as (inputs, count, points).
        """
        values, found = (
            self.node_values(inputs, time, np),
            np.zeros((self._rows, count, inputs.shape[1])),
        )
        pending = dict(zip(self.functions, gradients, strict=True))
        for node in reversed(self.steps):
            gradient, args = pending.pop(node), [values[arg] for arg in node.args]
            for k, arg in enumerate(node.args):
                if FREE not in arg.axes:
                    pending.setdefault(arg, 0 * gradient)
                elif arg.op == "column":
                    found[self._inputs[arg]] += node.data.pulled_back(args[0], gradient)
                elif arg.timed:
                    pending[arg] = pending.get(arg, 0) + gradient * _partial(node, args, k)
                else:
                    share = gradient * _partial(node, args, k)
                    found[self._inputs[arg]] += share.reshape(count, -1, share.shape[-1]).sum(
                        axis=1
                    )
        return found

    @property
    def has_cuda(self) -> bool:
        return _NOT_IN_C.isdisjoint(node.op for node in self.steps)

    def cuda_macros(self) -> dict[str, Any]:
        """For a kernel that includes `drives.cuh`."""
        sizes = {"DRIVES": len(self), "INPUTS": self._rows + len(self.waveforms)}
        constants = {"REAL_WITHIN": real.REAL_WITHIN, "NUDGE": waveforms.NUDGE}
        return sizes | constants | {"DRIVE_CODE": self._cuda()}

    def cuda_inputs(self, inputs: Array, xp: ArrayModule) -> Array:
        """(points, INPUTS): the inputs, and then the address of each waveform's table."""
        table = xp.empty((inputs.shape[1], len(inputs) + len(self.waveforms)))
        table[:, : len(inputs)] = inputs.T
        for column, node in enumerate(self.waveforms, len(inputs)):
            if node.args[1].op != "column":
                table.view("i8")[:, column] = address_of(node.data.table(xp))
        return table

    def _cuda(self) -> str:
        """Statements that fill `f[j]` from `t` and `input[i]`. They hold no text of the user's."""
        names = {TIME: "t"}
        for node, row in self._inputs.items():
            names[node] = f"input + {row.start}" if isinstance(row, slice) else f"input[{row}]"
        lines = []
        for number, node in enumerate(self.steps):
            args = [names[arg] for arg in node.args]
            if node.op in _C_SYMBOLS:
                code = _C_SYMBOLS[node.op].join(args)
            elif node.op == "raise":
                power = f"pow({args[0]}, {node.data}.0)"
                code = f"{args[0]} * {args[0]}" if node.data == 2 else power
            elif node.op == "waveform" and node.args[1].op == "column":
                code = f"piecewise<{node.data.cells}, {node.data.terms}>({args[1]}, {args[0]})"
            elif node.op == "waveform":
                table = f"input[{self._rows + self.waveforms.index(node)}]"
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


def _partial(node: Real, args: list[np.ndarray], k: int) -> np.ndarray | float:
    """The derivative of a step by its k-th argument."""
    x = args[k]
    match node.op:
        case "add":
            return 1.0
        case "multiply":
            return reduce(operator.mul, args[:k] + args[k + 1 :])
        case "waveform":  # the adjoint leaves a name that moves the knots to differences
            return 0.0
        case "abs":
            return np.sign(x)
        case "minimum" | "maximum":
            return (x < args[1 - k] if node.op == "minimum" else x > args[1 - k]) + (
                x == args[1 - k]
            ) / 2
        case "if_real":
            return float(k == 0)
        case "erf":
            return 2 / math.sqrt(math.pi) * np.exp(-x * x)
        case "angle":
            return (1 - 2 * k) * args[1 - k] / (args[0] ** 2 + args[1] ** 2)
        case "where":
            return (0.0, args[0], args[0] == 0)[k]
    # The other functions of t are analytic, so an imaginary step gives the slope to rounding.
    step = _IMAGINARY_STEP * (abs(x) + (x == 0))
    return (
        real.compute(node.op, node.data, [*args[:k], x + 1j * step, *args[k + 1 :]], np).imag / step
    )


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

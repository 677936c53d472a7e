"""`workflow: attention`"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Literal

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Backend
from gpuflow.engine.workload import Batch, Cost, Reader, Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.values import as_constant, as_list, is_list
from gpuflow.inputs.document import Document
from gpuflow.inputs.files import Files
from gpuflow.inputs.labels import Labels
from gpuflow.inputs.names import to_syntax
from gpuflow.inputs.settings import Settings
from gpuflow.inputs.stacks import Stack, StackInput, open_stack
from gpuflow.keys import Expression
from gpuflow.linalg.attending import solving
from gpuflow.linalg.attending.problem import AttentionOperands, AttentionProblem, leading_shape
from gpuflow.linalg.masked.product import result_type
from gpuflow.outputs import Arrays, Output
from gpuflow.solution import Solution, statuses
from gpuflow.workloads.common import stacked
from gpuflow.workloads.common.leading import leading_axes
from gpuflow.workloads.common.masks import MaskInput, mask_digest, open_mask, refusing
from gpuflow.workloads.common.pairing import Input, require_agreeing_coordinates

# What each stack's rows and columns run along.
_SIDES = {"q": ("m", "d"), "k": ("n", "d"), "v": ("n", "e"), "bias": ("m", "n")}


class AttentionSettings(Settings):
    """softmax(scale q kᵀ + bias) v over the entries that the mask keeps."""

    workflow: Literal["attention"]
    q: StackInput
    """A stack (..., heads, m, d)."""
    k: StackInput
    """A stack (..., groups, n, d). Head h uses group h // (heads / groups)."""
    v: StackInput
    """A stack (..., groups, n, e)."""
    mask: MaskInput = None
    """The entries that count, or a list of masks that must all keep them. Default: all."""
    scale: Expression = None
    """A real number. Default: 1/sqrt(d)."""
    bias: StackInput = None
    """A stack that broadcasts to (..., heads, m, n). An entry of -inf hides."""
    alibi: Expression = None
    """A slope for each head; slope * |column - (row + n - m)| is subtracted."""


@dataclass
class AttentionSolver:
    problem: AttentionProblem
    dtype: np.dtype
    slopes: np.ndarray | None
    scale: float
    backend: Backend
    methods: set[str] = field(default_factory=set)

    def compute(self, batch: Batch) -> Solution:
        backend, picks = self.backend, self.problem.picks_among_own(batch.points)
        q, k, v = (
            backend.xp.asarray(batch.inputs[x]).astype(self.dtype, copy=False) for x in "qkv"
        )
        bias = backend.xp.asarray(batch.inputs["bias"]) if "bias" in batch.inputs else None
        operands = AttentionOperands(self.problem, q, k, v, bias, self.slopes, self.scale, picks)
        found, invalid, method = solving.attend(operands, backend)
        self.methods.add(f"attention by {method}")
        return Solution.of(
            {"attention": backend.to_host(found)}, statuses(invalid, invalid, backend)
        )


def build(settings: AttentionSettings, document: Document) -> Workload:
    stacks, files = _stacks(settings, document), Files(document.folder)
    q, k, v, *bias = ((*x.sizes.values(), *x.shape) for x in stacks.values())
    with refusing("k"):
        leading_shape(q, k, v)
    opened = open_mask("mask", settings.mask, (q[-2], k[-2]), document.folder)
    with refusing("mask"):
        problem = AttentionProblem(q, k, v, opened.mask)
    with refusing("bias"):
        for shape in bias:
            problem.require_bias(shape)
    scale, slopes = _numbers(settings, problem, files)
    dtype = reduce(result_type, (stacks[x].dtype for x in "qkv"))
    sizes = {"row": problem.rows, "column": problem.value_size}
    output = Output("attention", sizes, dtype.name, "attention")
    inputs = [Input(key, stack, _SIDES[key]) for key, stack in stacks.items()]
    require_agreeing_coordinates(inputs + [Input("mask", x, ("m", "n")) for x in opened.stacks])
    with blame("q"):
        count = math.prod(problem.leading)
        limits.require_within(count, limits.GRID_POINTS, f"{count:,} matrices are")
        axes = leading_axes(
            problem.leading, [(x, x.sizes) for x in (*stacks.values(), *opened.stacks)]
        )
        labels = axes.labels + _along(stacks["q"], "row") + _along(stacks["v"], "column")
        coordinates = stacked.coordinates(axes.sizes, labels, [output])
    decisive = {key: stack.identity for key, stack in stacks.items()}
    decisive |= {"mask": mask_digest(problem.tiles), "scale": repr(scale)}
    decisive |= {} if slopes is None else {"alibi": str(slopes.tolist())}
    read_paths = tuple(path for stack in stacks.values() for path in stack.paths)
    paths = (*read_paths, *opened.paths, *files.paths, *document.own_path)
    read_bytes = sum(stack.matrix_bytes for stack in stacks.values())
    scores = problem.rows * problem.columns * problem.kept_share
    seconds = 1e-5 + scores * (1e-8 + 1e-10 * (problem.key_size + problem.value_size))
    return Workload(
        name=settings.workflow,
        summary=f"{problem.rows} queries on {problem.columns} keys of size {problem.key_size} in "
        f"{dtype.name}; {1 - problem.kept_share:.0%} of the work saved",
        sizes=axes.sizes,
        outputs=(output,),
        coordinates=coordinates,
        solver=partial(AttentionSolver, problem, dtype, slopes, scale),
        cost=Cost(seconds, 3 * read_bytes + 2 * output.bytes_per_point),
        provenance=stacked.provenance(settings, decisive, stacks, paths),
        reader=Reader(
            partial(_read, stacks, problem.heads_in_group),
            read_bytes,
            axes.chunks,
            read_paths,
            is_lazy=any(stack.is_lazy for stack in stacks.values()),
        ),
    )


def _stacks(settings: AttentionSettings, document: Document) -> dict[str, Stack]:
    stacks = {}
    for key in _SIDES if settings.bias is not None else "qkv":
        with blame(key):
            stack = stacks[key] = open_stack(getattr(settings, key), document.folder)
            if stack.dtype.kind == "c" or (key, stack.dtype.kind) == ("bias", "b"):
                raise WorkflowError(f"it must hold real numbers, but its type is {stack.dtype}")
    return stacks


def _numbers(
    settings: AttentionSettings, problem: AttentionProblem, files: Files
) -> tuple[float, np.ndarray | None]:
    """The scale and the slopes."""
    scale, slopes = 1 / math.sqrt(problem.key_size), None
    if settings.scale is not None:
        with blame("scale"):
            scale = as_constant(interpret(to_syntax(settings.scale, "scale"), {}, files.load), "it")
    if settings.alibi is not None:
        with refusing("alibi"):
            given = interpret(to_syntax(settings.alibi, "alibi"), {}, files.load)
            listed = as_list(given, "it") if is_list(given) else (given,)
            slopes = problem.checked_slopes(np.array([as_constant(x, "a slope") for x in listed]))
    return float(scale), slopes


def _along(stack: Stack, dim: str) -> list[Labels]:
    return [x for x in stack.labels if x.name == dim and x.dims == (dim,)]


def _read(stacks: Mapping[str, Stack], heads_in_group: int, region: Sequence[slice]) -> Arrays:
    found = {}
    for key, stack in stacks.items():
        if key in ("q", "bias") or heads_in_group == 1:
            found[key] = stack.read_broadcast(region)
            continue
        # A group is read once for all its heads.
        groups = np.arange(region[-1].start, region[-1].stop) // heads_in_group
        own = stack.read_broadcast([*region[:-1], slice(int(groups[0]), int(groups[-1]) + 1)])
        found[key] = own.take(groups - groups[0], axis=-3)
    return found

"""A masked product as the engine sees it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gpuflow import limits
from gpuflow.engine.workload import Cost, Reader, Workload
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.values import as_constant
from gpuflow.inputs.document import Document
from gpuflow.inputs.files import Files
from gpuflow.inputs.labels import Labels
from gpuflow.inputs.names import to_syntax
from gpuflow.linalg.masked import product
from gpuflow.linalg.masked.descriptions import MASK_NAMES, mask_shapes
from gpuflow.linalg.masked.storage import Blocked, Dense
from gpuflow.linalg.masked.work import Work, product_shape, with_masks
from gpuflow.outputs import Arrays, Coordinate, Output
from gpuflow.workloads.common import corrections, stacked
from gpuflow.workloads.common.leading import leading_axes
from gpuflow.workloads.common.masks import mask_digest, open_mask, refusing
from gpuflow.workloads.common.pairing import Input, require_agreeing_coordinates
from gpuflow.workloads.masked_matmul.operands import Operand, open_operand
from gpuflow.workloads.masked_matmul.settings import MaskedMatmulSettings
from gpuflow.workloads.masked_matmul.solver import ProductSolver


def build(settings: MaskedMatmulSettings, document: Document) -> Workload:
    folder, transposed, files = document.folder, settings.transpose_b, Files(document.folder)
    with refusing("a"):
        a = open_operand(settings.a, folder)
    with refusing("b"):
        b = open_operand(settings.b, folder)
        if not isinstance(b.storage, Dense):
            raise WorkflowError("it is a result in blocks, which only a may be")
        leading = product_shape(a.shape, b.shape, transposed)[:-2]
    shapes = zip(MASK_NAMES, mask_shapes(a.storage.shape, b.storage.shape, transposed), strict=True)
    masks = [open_mask(name, getattr(settings, name), shape, folder) for name, shape in shapes]
    with refusing(next((name for name in MASK_NAMES if getattr(settings, name) is not None), "b")):
        own, of_a, of_b = (opened.mask for opened in masks)
        in_blocks = settings.layout == "blocks"
        work = Work(a.storage, b.storage, transposed, (own, of_a, of_b), in_blocks)
        leading = with_masks(leading, work)
    with blame("scale"):
        scale = as_constant(interpret(to_syntax(settings.scale, "scale"), {}, files.load), "it")
    dtype = product.result_type(a.stack.dtype, b.stack.dtype)
    if settings.softmax and dtype.kind == "c":
        raise WorkflowError(f"it needs real numbers, but the product is {dtype}", ("softmax",))
    output = _output(work, dtype)
    stacks = [(x.stack, x.sizes) for x in (a, b)] + [(x, x.sizes) for m in masks for x in m.stacks]
    of_b_dims = ("n", "k") if transposed else ("k", "n")
    inputs = [Input("a", a.stack, ("m", "k") if isinstance(a.storage, Dense) else None)]
    inputs.append(Input("b", b.stack, of_b_dims))
    mask_dims = [("m", "n"), ("m", "k"), of_b_dims]
    for name, opened, dims in zip(MASK_NAMES, masks, mask_dims, strict=True):
        inputs += [Input(name, stack, dims) for stack in opened.stacks]
    require_agreeing_coordinates(inputs)
    with blame("b"):
        if math.prod(leading) > limits.GRID_POINTS:
            raise WorkflowError(f"{math.prod(leading):,} matrices are over the limit")
        axes = leading_axes(leading, stacks)
        labels = axes.labels + _matrix_labels(a, b, work)
        coordinates = stacked.coordinates(axes.sizes, labels, [output])
        added = _own_coordinates(work, axes.sizes, output, has_mask=own is not None)
        if clash := {x.name for x in added} & {*axes.sizes, *(x.name for x in coordinates)}:
            raise WorkflowError(f"the result has its own '{clash.pop()}'; rename the input's")
    (m, k, n), read_bytes = work.sizes, a.bytes_each + b.bytes_each
    kept = zip(MASK_NAMES, (work.kept, work.a_kept, work.b_kept), strict=True)
    decisive = {
        "a": a.stack.identity,
        "b": b.stack.identity,
        **{name: mask_digest(tiles) for name, tiles in kept},
        "transpose_b": str(transposed).lower(),
        "scale": repr(float(scale)),
        "softmax": str(settings.softmax).lower(),
        "layout": f"blocks of {work.block}" if isinstance(work.result, Blocked) else "dense",
    }
    paths = [*a.stack.paths, *b.stack.paths, *(x for m in masks for x in m.paths)]
    paths += [*files.paths, *document.own_path]
    provenance = stacked.provenance(settings, decisive, {"a": a.stack, "b": b.stack}, paths)
    seconds = 1e-6 + 5e-11 * m * k * n * work.kept_share + 1e-9 * output.bytes_per_point
    return Workload(
        name=settings.workflow,
        summary=f"({m} x {k}) @ ({k} x {n}) in {dtype.name}; {_savings(work)}",
        sizes=axes.sizes,
        outputs=(output,),
        coordinates=coordinates + added,
        solver=partial(ProductSolver, work, leading, output, scale, settings.softmax),
        cost=Cost(seconds, product.working_bytes(work, dtype) + read_bytes),
        provenance=replace(
            provenance, corrections=(*provenance.corrections, corrections.MASK_DIGEST)
        ),
        reader=Reader(
            partial(_read, a, b),
            read_bytes,
            axes.chunks,
            a.stack.paths + b.stack.paths,
            is_lazy=a.stack.is_lazy or b.stack.is_lazy,
        ),
    )


def _read(a: Operand, b: Operand, region: Sequence[slice]) -> Arrays:
    return {"a": a.read(region), "b": b.read(region)}


def _output(work: Work, dtype: np.dtype) -> Output:
    dims = ("block", "row", "column")[-len(work.result.array_shape) :]
    sizes = dict(zip(dims, work.result.array_shape, strict=True))
    if isinstance(work.result, Dense):
        return Output("product", sizes, dtype.name, "masked product")
    details = ("rows", work.sizes[0]), ("columns", work.sizes[2])
    return Output("blocks", sizes, dtype.name, "masked product", details)


def _matrix_labels(a: Operand, b: Operand, work: Work) -> list[Labels]:
    """The coordinates of a's rows and of b's columns."""
    if isinstance(work.result, Blocked):
        return []
    sides = (a, "row", "row"), (b, "row" if work.transpose_b else "column", "column")
    return [
        found._replace(name=dim, dims=(dim,))
        for operand, own, dim in sides
        for found in operand.stack.labels
        if found.name == own and found.dims == (own,)
    ]


def _own_coordinates(
    work: Work, sizes: dict[str, int], output: Output, has_mask: bool
) -> tuple[Coordinate, ...]:
    held, found = work.result, []
    if isinstance(held, Blocked):
        for name, values in (("block_row", held.block_row), ("block_column", held.block_column)):
            found.append(Coordinate(name, ("block",), "int64", values.take))
    if has_mask:
        own = zip(reversed(sizes), reversed(work.kept.leading), strict=False)
        dims = [name for name, size in own if size > 1][::-1]
        found.append(Coordinate("mask", (*dims, *output.sizes), "bool", partial(_mask_at, work)))
    return tuple(found)


def _mask_at(work: Work, positions: np.ndarray) -> np.ndarray:
    held = work.result
    if not len(positions):
        return np.zeros(0, bool)
    *index, row, column = np.unravel_index(positions, (work.kept.variants, *held.array_shape))
    if isinstance(held, Blocked):
        slot = index.pop()
        row = row + held.block * held.block_row[slot]
        column = column + held.block * held.block_column[slot]
    return work.kept.at(index[0], row, column)


def _savings(work: Work) -> str:
    kept, total = work.blocks_kept, work.blocks_total
    saved = f"{1 - work.kept_share:.0%} of the work saved"
    if kept == total and work.hides_inputs:
        return f"{saved} by what is hidden in the operands"
    return f"{kept:,} of {total:,} blocks kept, {saved}"

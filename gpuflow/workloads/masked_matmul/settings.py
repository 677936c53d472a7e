"""The keys of `workflow: masked_matmul`."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from gpuflow.inputs.settings import MappingOr, Settings, TextOrArray
from gpuflow.inputs.stacks import StackInput
from gpuflow.keys import Expression, Model


class MaskSettings(Model):
    """Give pattern or path."""

    pattern: Literal["full", "fixed", "window", "bigbird"] | None = None
    path: str | None = None
    """A Boolean array: zarr or .npy. It may have leading dimensions."""
    array: Annotated[Any, WithJsonSchema({"not": {}})] = None
    """From Python only, in place of path."""
    per: Literal["entry", "block"] | None = None
    """What each element of that array stands for. Default: entry."""
    block: int | None = None
    """The side of a block. Default: 16."""
    causal: bool | None = None
    """Keep only the entries with column <= row."""
    local: int | None = None
    """Blocks in a window of the fixed pattern. Default: 4."""
    global_: int | None = Field(None, alias="global")
    """Block columns that every row keeps, in fixed and bigbird. Default: 1."""
    width: int | None = None
    """Blocks to each side of the diagonal, in window and bigbird. Default: 1."""
    random: int | None = None
    """More blocks in each row of bigbird. Default: 1."""
    seed: int | None = None
    """The seed that chooses those blocks. Default: 0."""


MaskInput = MappingOr[MaskSettings, TextOrArray]


class MaskedMatmulSettings(Settings):
    """scale * (a @ b) where mask is set, and 0 elsewhere."""

    workflow: Literal["masked_matmul"]
    a: StackInput
    """A stack (..., m, k), or an earlier result in either layout."""
    b: StackInput
    """A stack (..., k, n)."""
    transpose_b: bool = False
    """b is (..., n, k)."""
    mask: MaskInput = None
    """The entries of the result to compute. Default: all."""
    a_mask: MaskInput = None
    """The terms of the entries of a that it hides are dropped."""
    b_mask: MaskInput = None
    """The same for b as it is given."""
    scale: Expression = 1
    """A real number, such as 1/sqrt(64)."""
    softmax: bool = False
    """Normalise each row over its kept entries."""
    layout: Literal["dense", "blocks"] = "dense"
    """blocks holds only the blocks that the mask keeps."""

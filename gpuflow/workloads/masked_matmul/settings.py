"""The keys of `workflow: masked_matmul`."""

from typing import Literal

from gpuflow.inputs.settings import Settings
from gpuflow.inputs.stacks import StackInput
from gpuflow.keys import Expression
from gpuflow.workloads.common.masks import MaskInput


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

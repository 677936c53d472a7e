"""The tensor factors of a system, and product states by their levels."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np
from scipy import sparse

from gpuflow.backends.cpu.backend import CPU
from gpuflow.errors import Key, WorkflowError, blame
from gpuflow.expr.language.values import Value, as_constant, as_count, as_list, as_whole
from gpuflow.expr.real import Real
from gpuflow.expr.scalar import Scalar
from gpuflow.inputs.names import Namespace
from gpuflow.operators.matrix import FixedMatrix
from gpuflow.operators.sector_basis import SectorBasis
from gpuflow.outputs import Coordinate
from gpuflow.workloads.common.swept import name_of

State = tuple[int, ...]
_ROUNDING = 1e-12


def dims_of(names: Namespace, operators: Iterable[str], size: int) -> tuple[int, ...]:
    """Those of the key `dims`, or else those of the lattices and Qobjs in these definitions."""
    if (given := names.values.get(name_of(("dims",)))) is None:
        found = sorted(names.factorings(operators, size))
        if len(found) > 1:
            cause = f"this key is needed, since H has both {list(found[0])} and {list(found[1])}"
            raise WorkflowError(cause, ("dims",))
        return found[0] if found else (size,)
    with blame("dims"):
        dims = tuple(as_count(x, "a factor's size", 1, size) for x in as_list(given, "it"))
        if math.prod(dims) != size:
            raise WorkflowError(
                f"the sizes multiply to {math.prod(dims):,}, but the system has {size:,} levels"
            )
    return dims


def levels_of(value: Value, dims: tuple[int, ...]) -> list[Real]:
    """Those of a product state. They may depend on the axes."""
    levels = (value,) if isinstance(value, Scalar) else as_list(value, "a product state")
    if len(levels) != len(dims):
        hint = "; give their sizes as dims" if len(dims) == 1 else ""
        raise WorkflowError(
            f"a state needs a level for each factor of {list(dims)}, but has {len(levels)}{hint}"
        )
    pairs = enumerate(zip(levels, dims, strict=True))
    return [as_whole(x, f"the level of factor {i}", 0, size - 1) for i, (x, size) in pairs]


def product_state(value: Value, dims: tuple[int, ...]) -> State:
    levels = enumerate(levels_of(value, dims))
    return tuple(int(as_constant(Scalar(x), f"the level of factor {i}")) for i, x in levels)


def position_of(state: State, dims: tuple[int, ...]) -> int:
    """Its number in the whole basis."""
    return sum(level * math.prod(dims[i + 1 :]) for i, level in enumerate(state))


def labelled_states(
    given: Value, dims: tuple[int, ...], embedding: FixedMatrix | None, key: Key = ("states",)
) -> tuple[list[int], Coordinate]:
    """For the key `states`: each one's number in the basis that is solved in, and their names."""
    texts: dict[int, str] = {}
    with blame(*key):
        if not (values := as_list(given, "it")):
            raise WorkflowError("at least one state is needed")
    for i, value in enumerate(values):
        with blame(*key, i):
            state = product_state(value, dims)
            label, text = position_of(state, dims), ",".join(map(str, state))
            if embedding is not None and (label := _sector_column(embedding, label)) < 0:
                raise WorkflowError(f"the state {text} lies outside the sector")
            if label in texts:
                cause = (
                    "it is given twice"
                    if texts[label] == text
                    else f"the sector's symmetry makes it the same state as {texts[label]}"
                )
                raise WorkflowError(cause)
            texts[label] = text
    names = partial(np.take, np.array(list(texts.values()), object))
    return list(texts), Coordinate("state", ("level",), "str", names)


def _sector_column(embedding: FixedMatrix, position: int) -> int:
    """The one state of the sector that holds a product state, or -1."""
    if isinstance(embedding, SectorBasis):
        (column,), (entry,) = embedding.locate(np.array([position]), CPU)
        return int(column) if entry else -1
    is_held = sparse.csr_array(abs(embedding.entries) > _ROUNDING).astype(int)
    if is_held.sum(axis=1).max() > 1:
        raise WorkflowError(
            "product states cannot label this sector's levels: its symmetries mix them, "
            "where a label needs ones that only permute them"
        )
    return int((is_held @ np.arange(1, is_held.shape[1] + 1))[position]) - 1

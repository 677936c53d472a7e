"""The gradients of a masked product, which are masked products under the same three masks."""

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.linalg.dispatch import backend_for
from gpuflow.linalg.masked.functions import unchecked
from gpuflow.linalg.masked.storage import Blocked, Dense, Storage
from gpuflow.linalg.masked.work import Work
from gpuflow.linalg.masks.keys import Described
from gpuflow.linalg.masks.tiles import Tiles


def of_a(work: Work, gradient: Array, b: Array, scale: float) -> Array:
    """G bᵀ for each result, held as a is. For complex numbers, b must be the conjugate."""
    given = work.given
    in_blocks = isinstance(given, Blocked)

    def make() -> Work:
        own = Described([work.a_kept], given.block if isinstance(given, Blocked) else None)
        masks = own, Described([work.kept]), Described([work.b_kept])
        return Work(work.result, work.b, not work.transpose_b, masks, in_blocks)

    derived = work.derived("gradient of a", make)
    found = unchecked(derived, gradient, b, scale)
    if not isinstance(given, Blocked) or not isinstance(held := derived.result, Blocked):
        return found
    # The masks may hide some of a's blocks, and those that are left come in their own order.
    keys, wanted = (x.block_row * given.shape[1] + x.block_column for x in (held, given))
    order = np.argsort(wanted)
    with backend_for(found) as backend:
        places = order[np.searchsorted(wanted, keys, sorter=order)]
        whole = backend.xp.zeros((*found.shape[:-3], *given.array_shape), found.dtype)
        whole[..., derived.derived(id(backend), lambda: backend.xp.asarray(places)), :, :] = found
    return whole


def of_b(work: Work, gradient: Array, a: Array, scale: float) -> Array:
    """aᵀ G for each result, held as b is. Only a left factor can be in blocks."""
    if isinstance(work.result, Dense):
        factors = (work.given, work.a_kept, a), (work.result, work.kept, gradient)
    else:
        if isinstance(work.given, Blocked):
            with backend_for(a) as backend:
                a = work.given.expanded(a, backend.xp)
        factors = (work.result, work.kept, gradient), (Dense(work.given.shape), work.a_kept, a)
    (left, left_kept, x), (right, right_kept, y) = factors
    is_flipped = isinstance(work.result, Dense) == work.transpose_b

    def make() -> Work:
        kept: list[Tiles] = [work.b_kept.transposed() if is_flipped else work.b_kept]
        masks = tuple(Described([own]) for own in (*kept, left_kept.transposed(), right_kept))
        return Work(_transposed(left), Dense(right.shape), False, masks, in_blocks=False)

    found = unchecked(work.derived("gradient of b", make), x.swapaxes(-1, -2), y, scale)
    return found.swapaxes(-1, -2) if is_flipped else found


def _transposed(storage: Storage) -> Storage:
    shape = storage.shape[1], storage.shape[0]
    if isinstance(storage, Blocked):
        return Blocked(shape, storage.block, storage.block_column, storage.block_row)
    return Dense(shape)

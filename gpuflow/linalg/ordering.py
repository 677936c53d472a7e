"""Putting eigenvalues, and their vectors, in order."""

from gpuflow.backends.base import Array, ArrayModule


def order_with_ties(first: Array, second: Array, within: Array | float, xp: ArrayModule) -> Array:
    """The order (batch, n) by rising `first` (batch, n), and by `second` where that is `within`."""
    order = xp.argsort(first, axis=1)
    is_apart = xp.diff(xp.take_along_axis(first, order, axis=1), axis=1) > within
    if not is_apart.size or not len(tied := xp.flatnonzero(is_apart.view("u1").min(axis=1) == 0)):
        return order
    group = xp.zeros((len(tied), first.shape[1]), int)
    group[:, 1:] = xp.cumsum(is_apart[tied], axis=1)
    ranks = xp.argsort(xp.argsort(xp.take_along_axis(second[tied], order[tied], axis=1)))
    refined = xp.argsort(group * first.shape[1] + ranks)
    order[tied] = xp.take_along_axis(order[tied], refined, axis=1)
    return order


def reordered(array: Array, order: Array, xp: ArrayModule) -> Array:
    """y[b, ..., k] = x[b, ..., order[b, k]], for x (batch, ..., n) and an order (batch, m)."""
    # One flat index takes a third of the GPU launches of take_along_axis.
    *rows, length = array.shape
    starts = xp.arange(0, array.size, length).reshape(*rows, 1)
    return array.take(starts + order.reshape(len(order), *[1] * (array.ndim - 2), order.shape[1]))

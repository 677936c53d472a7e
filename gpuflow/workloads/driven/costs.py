"""Rough times on one core, from which chunks are sized and methods are chosen."""

from gpuflow.floquet.system import System

_PRODUCTS_PER_STEP = 20  # and as many rows of phases
_PRODUCTS_PER_ROUGH_STEP = 150  # with generator or collapse: several runs, each with more steps
_ACTIONS_PER_STEP = 10
_SECONDS_PER_ENTRY = 1e-7  # of a state, for a layer of gates or a product with H
_SECONDS_PER_CALL = 1e-4  # with a drive, each point takes its own calls


def product_seconds(size: int) -> float:
    return 1.3e-10 * size**3 + 1e-7 * size


def map_seconds(system: System, steps: float) -> float:
    """To form the one-period map in so many steps."""
    products = _PRODUCTS_PER_STEP * steps + len(system.segments)
    if not system.segments[0].is_hermitian:
        products = _PRODUCTS_PER_ROUGH_STEP * (steps + len(system.segments))
    return product_seconds(system.size) * products


def carrying_seconds(system: System, steps: float) -> float:
    """To carry one state through a period, with no matrix."""
    per_action = _SECONDS_PER_ENTRY * system.size + _SECONDS_PER_CALL * (1 if steps else 0.01)
    return per_action * (_ACTIONS_PER_STEP * steps + len(system.segments) / 2)

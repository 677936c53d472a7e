"""The state at t = 0, at each point."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from gpuflow import limits
from gpuflow.backends.base import Array
from gpuflow.backends.stacks import dagger, frobenius, squared_modulus
from gpuflow.errors import WorkflowError, blame
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.values import Value, as_operator, is_list, kind
from gpuflow.expr.language.vectors import as_terms
from gpuflow.expr.points import Points, few_points
from gpuflow.expr.scalar import Scalar
from gpuflow.floquet.system import System
from gpuflow.inputs.names import Namespace
from gpuflow.operators.sector_basis import SectorBasis
from gpuflow.workloads.common.factors import levels_of
from gpuflow.workloads.common.swept import name_of
from gpuflow.workloads.evolve.settings import SITES

Faults = dict[str, np.ndarray]  # masks (points,) on the host, by their cause
_WITHIN = 1e-7  # a length that is found from its square is known no better
_ROUNDING = 1e-9
_OUTSIDE = "the initial state lies outside the sector"
_NOT_A_STATE = "the initial state is 0, NaN or Inf"


class Initial(ABC):
    @abstractmethod
    def faults(self, points: Points) -> Faults:
        """The points are on the host. Nothing of a state's size is made for this."""

    @abstractmethod
    def states(self, points: Points) -> Array:
        """Unit vectors (points, n) in the sector's basis, or density matrices (points, n, n)."""


class Vector(Initial):
    def __init__(self, value: Value, system: System) -> None:
        terms = as_terms(value, "it")
        self._coefficients, whole = list(terms), np.array(list(terms.values())).T
        if len(whole) != system.users_size:
            raise WorkflowError(
                f"it has {len(whole):,} entries, but the system has {system.users_size:,} states"
            )
        if any(x.timed for x in terms):
            raise WorkflowError("it cannot depend on t")
        # The scale drops out, and so could only overflow.
        whole = self._columns = whole / (abs(whole).max() or 1)
        self._products = [dagger(whole) @ whole]
        if (embedding := system.embedding) is not None:
            self._columns = embedding.adjoint().apply(whole + 0j)
            outside = whole - embedding.apply(self._columns)
            self._products.append(dagger(outside) @ outside)

    def _weights(self, points: Points) -> Array:
        return points.backend.xp.stack([points.value(x) for x in self._coefficients], axis=1)

    def faults(self, points: Points) -> Faults:
        weights = self._weights(points)
        whole, *outside = (((weights @ x) * weights).sum(axis=1).real for x in self._products)
        found = {_NOT_A_STATE: ~((whole > 0) & (whole < math.inf))}
        return found | ({_OUTSIDE: outside[0] > _WITHIN**2 * whole} if outside else {})

    def states(self, points: Points) -> Array:
        xp = points.backend.xp
        states = self._weights(points) @ xp.asarray(self._columns, complex).T
        return states / xp.sqrt(squared_modulus(states).sum(axis=1, keepdims=True))


class Product(Initial):
    def __init__(self, value: Value, dims: tuple[int, ...], system: System) -> None:
        self._levels, self._dims, self._system = levels_of(value, dims), dims, system

    def _positions(self, points: Points) -> Array:
        """In the whole basis; negative where a level is not one of its factor's."""
        xp, total = points.backend.xp, 0
        levels = [points.value(x) for x in self._levels]
        for level, size in zip(levels, self._dims, strict=True):
            total = total * size + xp.nan_to_num(level).astype(np.int64)
        return xp.where(xp.isfinite(sum(levels)), total, -1)

    def faults(self, points: Points) -> Faults:
        positions, embedding = self._positions(points), self._system.embedding
        found = {"a level of the initial state is not one of its factor's": positions < 0}
        distinct, spread = np.unique(np.maximum(positions, 0), return_inverse=True)
        if isinstance(embedding, SectorBasis):
            found[_OUTSIDE] = ~np.array([embedding.holds(x) for x in distinct])[spread]
        elif embedding is not None:
            found[_OUTSIDE] = (abs(embedding.entries[distinct]) ** 2).sum(axis=1)[
                spread
            ] < 1 - _ROUNDING
        return found

    def states(self, points: Points) -> Array:
        backend, xp, system = points.backend, points.backend.xp, self._system
        positions, entries = xp.maximum(self._positions(points), 0), xp.ones(len(points))
        embedding = system.embedding
        if isinstance(embedding, SectorBasis):
            (positions, entries), embedding = embedding.locate(positions, backend), None
        states = xp.zeros(
            (len(points), system.size if embedding is None else system.users_size), complex
        )
        states[xp.arange(len(points)), positions] = entries.conj()
        return states if embedding is None else embedding.adjoint().apply(states.T, backend).T


class Mixed(Initial):
    def __init__(self, value: Value, system: System) -> None:
        operator = as_operator(value, "it")
        if operator.size != system.size:
            raise WorkflowError(
                f"it is {operator.size} x {operator.size}, but the system has {system.size} levels"
            )
        self._matrix = operator.as_matrix("a density matrix")

    def faults(self, points: Points) -> Faults:
        states = self.states(points)
        is_finite = np.isfinite(states).all(axis=(1, 2))
        states = np.nan_to_num(states * is_finite[:, None, None])
        is_skew = frobenius(states - dagger(states), np) > _ROUNDING
        is_negative = np.linalg.eigvalsh(states)[:, 0] < -_ROUNDING
        return {
            "the initial density matrix has no trace, or is NaN or Inf": ~is_finite,
            "the initial density matrix is not Hermitian and positive": is_skew | is_negative,
        }

    def states(self, points: Points) -> Array:
        states = points.matrix(self._matrix) + points.backend.xp.zeros((len(points), 1, 1), complex)
        return states / abs(states.trace(0, 1, 2))[:, None, None]


def initial_of(
    names: Namespace, system: System, dims: Callable[[], tuple[int, ...]], is_open: bool
) -> Initial:
    """It is refused if it is wrong at a sample of the grid."""
    initial: Initial
    if (sites := names.values.get(name_of(SITES))) is not None:
        factors = dims()
        with blame(*SITES):
            initial = Product(sites, factors, system)
    else:
        with blame("initial"):
            if is_list(value := names.values[name_of(("initial",))]):
                initial = Vector(value, system)
            elif is_open and not isinstance(value, Scalar):
                initial = Mixed(value, system)
            else:
                hint = "" if isinstance(value, Scalar) else "; a density matrix needs collapse"
                raise WorkflowError(
                    f"it must be a flat list or {{sites: [...]}}, but is {kind(value)}{hint}"
                )
    _check(initial, names.grid, system)
    return initial


def _check(initial: Initial, grid: Grid, system: System) -> None:
    with np.errstate(all="ignore"):
        for point in few_points(grid, min(system.size, limits.OPEN_SYSTEM_SIZE) ** 2):
            for cause in (cause for cause, mask in initial.faults(point).items() if mask[0]):
                sizes = f", which has {system.size:,} of the {system.users_size:,} states" * (
                    cause == _OUTSIDE
                )
                where = f", at {grid.describe(point.numbers[0])}" if grid.axes else ""
                raise WorkflowError(cause + sizes + where, ("initial",))

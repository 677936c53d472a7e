"""The levels of U nearest to an eigenphase, by a polynomial filter. See Luitz, arXiv:2102.05054.

With V = exp(iφ) U, the filter F = (1 + 2 Re Σ_(m=1..k) V^m) / (2k + 1) is Hermitian, has U's
vectors, and falls from 1 as their eigenphases leave φ. Lanczos finds its largest values, and U
sorts those out.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuflow.backends.base import Array
from gpuflow.backends.progress import Progress
from gpuflow.backends.stacks import squared_modulus
from gpuflow.backends.tuning import OF_A_GPU, Tuning
from gpuflow.dynamics.matrix_free.layers import LayeredPropagator, MatrixFreeHamiltonian
from gpuflow.dynamics.matrix_free.series import DRIVE_TERMS
from gpuflow.floquet.lanczos import BlockLanczos, orthonormal, products, random_rows
from gpuflow.linalg.dense.structure import rounding_of

_EDGE = 0.6 * math.pi  # k times the window's half-width, where the filter has fallen to 1/2
_MAIN_LOBE = 0.25  # no side lobe is as high, so above this the filter orders levels by distance
_MOST_CROWDING = 16  # of the window over the mean density, that the filter's degree follows
_FILTER_SHARE = 0.05  # of the tolerance, for a residual of the filter
_SAME_VALUE = 1e3  # times that residual: closer values may be copies of one
_MAP_TOLERANCE = 1e-14  # the filter multiplies it by its degree
_MOST_RESTARTS, _MOST_TRIES = 200, 12
_USUAL_VECTORS = 2.7  # for each level


class Window(NamedTuple):
    phases: np.ndarray  # (count,): εT - φ, in any order
    modes: Array  # (count, n)
    error: float  # the largest residual ‖U x - exp(-iεT) x‖, and U's own error
    # The part of it that mixes the modes with each other, in which the residual enters squared.
    mixing_error: float


def block_size(count: int, size: int, tuning: Tuning) -> int:
    """A wider block needs more vectors in all, but the device needs one that keeps it busy."""
    return max(tuning.least_lanczos_block if size <= 2**16 else 0, 8 if count >= 64 else 4)


def room_for(count: int, block: int) -> int:
    """The most Lanczos vectors that are kept."""
    return 2 * count + 24 * block


def working_bytes(count: int, size: int, is_driven: bool) -> int:
    """The Lanczos vectors with those of a restart, or else the copies of the modes."""
    block = block_size(count, size, OF_A_GPU)
    in_a_step = (DRIVE_TERMS + 8 if is_driven else 6) * block
    return 16 * size * (room_for(count, block) + 2 * count + in_a_step)


class WindowSearch:
    def __init__(
        self, hamiltonian: MatrixFreeHamiltonian, phase: float, symmetric_after: float | None
    ) -> None:
        """At one point, for the eigenphase φ.

        If U equals its transpose when it starts at the fraction `symmetric_after` of the first
        segment, the filter is real there. It then takes half the work and half the memory.
        """
        self._backend, self._size, spans = (
            hamiltonian.backend,
            hamiltonian.terms.system.size,
            hamiltonian.period,
        )
        self._forward = hamiltonian.propagator(spans, _MAP_TOLERANCE, turn=np.exp(1j * phase))
        self._dtype: type = complex if symmetric_after is None else float
        if symmetric_after is None:
            self._back = hamiltonian.propagator(spans, _MAP_TOLERANCE, -1, np.exp(-1j * phase))
        number, start, duration = spans[0]
        part = [(number, start, (symmetric_after or 0) * duration)]
        self._into, self._out_of = (
            hamiltonian.propagator(part, _MAP_TOLERANCE, sign) for sign in (1, -1)
        )

    def solve(self, count: int, tolerance: float) -> Window | None:
        """None if the window could not be completed."""
        if not self._forward.error[0] < 1:
            return None
        backend, size = self._backend, self._size
        block = block_size(count, size, backend.tuning)
        wanted = 1.05 * count + block
        even = _EDGE * size / (math.pi * wanted)
        work = _USUAL_VECTORS * count / block * even * self._forward.work
        self._progress = Progress(1, work * (2 if self._dtype is complex else 1), backend)
        degree = self._degree(wanted / size, even, block)
        accuracy = max(_FILTER_SHARE * tolerance, 1e-14 + degree * 1e-17)
        for _ in range(_MOST_TRIES):
            start = random_rows((block, size), self._dtype, 0, backend)
            action = partial(self._filtered, degree=degree)
            found = self._largest(action, start, count, accuracy, degree > 1)
            if found is None:
                degree //= 2
                if not degree:
                    return None
            elif block < count and _most_copies(found[0], _SAME_VALUE * accuracy) >= block:
                # A block finds only as many copies of a level as it has columns.
                block = min(4 * block, count)
            else:
                return self._sorted_out(found[1], tolerance)
        return None

    def _degree(self, share: float, even: float, block: int) -> int:
        """The k at which this share of the levels is in the window, from the moments ⟨x|V^m|x⟩."""
        start = random_rows((block, self._size), complex, 0, self._backend)[None]
        states, degree = start, max(2.0, even)
        moments: list[Array] = []
        bra = start.conj().ravel()
        while 1.5 * len(moments) < degree:
            while len(moments) < degree:
                states = self._forward.apply(states, self._progress)
                moments.append(bra @ states.ravel())
            values = self._backend.to_host(self._backend.xp.stack(moments)).real / block
            m, widths = (
                np.arange(1, len(values) + 1),
                np.geomspace(share / _MOST_CROWDING, 1, 200) * math.pi,
            )
            shares = (
                widths + 2 * np.sin(np.outer(widths, m)) @ (values * np.sinc(m / (len(m) + 1)) / m)
            ) / math.pi
            degree = _EDGE / widths[np.argmax(np.append(shares[:-1], 1) >= share)]
        return max(1, round(degree))

    def _summed(self, propagator: LayeredPropagator, states: Array, degree: int) -> Array:
        """Σ_(m=0..k) V^m x, by Horner's rule."""
        total = states
        for _ in range(degree):
            total = propagator.apply(total, self._progress, added=states)
        return total

    def _filtered(self, rows: Array, degree: int) -> Array:
        states = self._out_of.apply(rows[None].astype(complex, copy=False), self._progress)
        total = self._summed(self._forward, states, degree)
        if self._dtype is float:
            total = 2 * self._into.apply(total, self._progress).real
        else:
            total = total + self._summed(self._back, states, degree)
        return (total[0] - rows) / (2 * degree + 1)

    def _largest(
        self,
        action: Callable[[Array], Array],
        start: Array,
        count: int,
        accuracy: float,
        has_lobes: bool,
    ) -> tuple[np.ndarray, Array] | None:
        """The filter's largest values and their vectors; None if they reach into the side lobes."""
        block = len(start)
        room = min(room_for(count, block), self._size - block)
        lanczos, restarts, steps_to_wait = BlockLanczos(action, start, room, self._backend), 0, 0
        while restarts <= _MOST_RESTARTS:
            lanczos.extend()
            steps_to_wait -= 1
            if not lanczos.is_full and (
                lanczos.count < 1.5 * count + 4 * block or steps_to_wait > 0
            ):
                continue
            values, residuals, coefficients = lanczos.ritz()
            is_low, worst = has_lobes and values[count - 1] < _MAIN_LOBE, residuals[:count].max()
            if worst <= accuracy or (is_low and lanczos.is_full):
                return (
                    None if is_low else (values[:count], lanczos.vectors(coefficients[:, :count]))
                )
            # No step gains more than two digits.
            steps_to_wait = math.floor(math.log10(worst / accuracy) / 2)
            if lanczos.is_full:
                kept = min(count + (room - count) // 3, lanczos.count - block)
                lanczos.restart(values[:kept], coefficients[:, :kept])
                restarts += 1
        return None

    def _images(self, propagator: LayeredPropagator, rows: Array) -> Array:
        """A few at a time, since a propagator needs copies of its states."""
        images = self._backend.xp.empty(rows.shape, complex)
        for some in (slice(k, k + 16) for k in range(0, len(rows), 16)):
            images[some] = propagator.apply(
                rows[None, some].astype(complex, copy=False), self._progress
            )[0]
        return images

    def _sorted_out(self, rows: Array, tolerance: float) -> Window:
        """The filter cannot tell φ + θ from φ - θ. V does, in the span of its vectors."""
        backend, xp, count = self._backend, self._backend.xp, len(rows)
        rows = self._images(self._out_of, rows)
        images = self._images(self._forward, rows)
        # At the window's edge, one of such a pair may be missing from the span. V gives it back.
        outside = images - products(rows, images).T @ rows
        lengths, turn = np.linalg.eigh(backend.to_host(products(outside, outside)))
        if missing := int((lengths > max((tolerance / 4) ** 2, 1e-13 * lengths[-1], 1e-26)).sum()):
            more = orthonormal(
                xp.asarray((turn / np.sqrt(abs(lengths)))[:, -missing:].T) @ outside, rows, backend
            )
            rows, images = (
                xp.concatenate([rows, more]),
                xp.concatenate([images, self._images(self._forward, more)]),
            )
        del outside
        values, vectors = _nearest_to_one(backend.to_host(products(rows, images)), count)
        combinations = xp.asarray(np.ascontiguousarray(vectors.T))
        rows, images = combinations @ rows, combinations @ images
        images -= xp.asarray(values[:, None]) * rows
        residual = math.sqrt(float(squared_modulus(images).sum(axis=1).max()))
        of_map = float(self._forward.error[0])
        mixing = of_map + rounding_of(count) + residual**2 * self._size
        return Window(-np.angle(values), rows, residual + of_map, mixing)


def _most_copies(falling: np.ndarray, within: float) -> int:
    """The size of the largest cluster before the last, which may be cut short as it likes."""
    return int(np.diff(np.flatnonzero(-np.diff(falling) > within), prepend=-1).max(initial=0))


def _nearest_to_one(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """So many eigenvalues and vectors of a nearly unitary matrix, from a Hermitian part of it.

    That part confuses levels on the two sides of its turning point, so a few are tried.
    """
    tries = []
    for angle in (0, 0.7, -0.9):
        turned = 1j * np.exp(1j * angle) * matrix
        vectors = np.linalg.eigh(turned + turned.conj().T)[1]
        values = np.vecdot(vectors.T, (matrix @ vectors).T)
        kept = np.argsort(-values.real)[:count]
        residual = np.linalg.norm(
            matrix @ vectors[:, kept] - vectors[:, kept] * values[kept], axis=0
        )
        tries.append((residual.max(), angle, values[kept], vectors[:, kept]))
        if abs(np.angle(values)).max() < 1:
            break
    return min(tries, key=lambda x: x[:2])[2:]

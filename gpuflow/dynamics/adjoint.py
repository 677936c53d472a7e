"""How some functions of an evolving state change with the coefficients of its equation.

For x' = Σ c_j(t) M_j x, one pass forward keeps the state at each step, and one pass back carries
each function's gradient. Both take Runge-Kutta steps, and the second is the exact transpose of the
first. Columns are (n, steps, points, k), so that a matrix acts on all of them in one product.
"""

from collections.abc import Iterator

import numpy as np

from gpuflow.backends.base import Array, Backend, MaybeArray
from gpuflow.backends.batches import even_parts
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.stacks import dagger, frobenius
from gpuflow.dynamics.density.stages import STAGES, tableau
from gpuflow.dynamics.slices import Slices, cut, ranks, sample_fractions
from gpuflow.dynamics.system import Segment
from gpuflow.expr.operators import STATIC
from gpuflow.expr.points import Points
from gpuflow.operators.matrix import FixedMatrix

_RADIANS_IN_A_STEP = 2.5  # at the coarsest, where the method is still stable
_LARGEST_FORMED = 24  # up to here, each step's matrix is formed, and all steps are taken at once
_ENTRIES_AT_ONCE = 2**19


def coefficients_of(segment: Segment, points: Points) -> Array:
    """(coefficients, points): the inputs of the drives, and then each term's amplitude."""
    amplitudes = [points.value(x.amplitude)[None] for x in segment.terms]
    return points.backend.xp.concatenate([segment.drives.inputs(points), *amplitudes])


class AdjointLeg:
    """The part of a segment between two fractions of it, at some points on the host."""

    def __init__(
        self, segment: Segment, ends: tuple[float, float], points: Points, backend: Backend
    ) -> None:
        self._segment, self._backend, self._count = segment, backend, len(points)
        self._unit = -1j if segment.is_hermitian else 1
        own = coefficients_of(segment, points)
        self._inputs, self._amplitudes = np.split(own, [len(own) - len(segment.terms)])
        self._matrices = [
            x.matrix
            if isinstance(x.matrix, FixedMatrix)
            else backend.xp.asarray(points.value(x.matrix))
            for x in segment.terms
        ]
        self._adjoints = [
            x.adjoint() if isinstance(x, FixedMatrix) else dagger(x) for x in self._matrices
        ]
        start, duration = points.value(segment.start), points.value(segment.duration)
        time = start + ends[0] * duration, (ends[1] - ends[0]) * duration
        self._slices = slices = cut(segment.drives, self._inputs, *time, CPU)[0]
        times = slices.start + sample_fractions(segment.drives)[:, None] * slices.width
        peaks = abs(self._weights(times, slices.point)).max(axis=1)
        rate = sum(
            peak * self._norm(x)[slices.point]
            for peak, x in zip(peaks, self._matrices, strict=True)
        )
        if segment.drives.bandwidth is not None:
            rate += points.value(segment.drives.bandwidth)[slices.point]
        self._steps = np.ceil(rate * slices.width / _RADIANS_IN_A_STEP).clip(min=1).astype(int)

    def _norm(self, matrix: FixedMatrix | Array) -> np.ndarray:
        if isinstance(matrix, FixedMatrix):
            return np.full(self._count, matrix.norm_bound(self._backend))
        return self._backend.to_host(frobenius(matrix, self._backend.xp))

    def _weights(self, times: np.ndarray, point: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The c_j (terms, ...), at times whose last dimension runs over these points."""
        f = self._segment.drives.values(self._inputs[:, point], times, np)
        found = np.empty((len(self._matrices), *times.shape))
        for j, (drive, *_) in enumerate(self._segment.terms):
            found[j] = self._amplitudes[j, point] * (1 if drive == STATIC else f[drive])
        return found

    def refine(self, factor: int) -> None:
        """Take so many times the fewest steps. A point with fewer ends with some of no width."""
        steps = self._slices.subdivided(factor * self._steps, CPU)[0]
        place = ranks(steps.point, np), steps.point
        start, width = np.zeros((2, place[0].max() + 1, self._count))
        start[place], width[place] = steps.start, steps.width
        flat = Slices(steps.point, start, width)
        self._times = np.stack([flat.inside(x, np) for x in tableau().nodes])
        self._times, self._width = np.where(width > 0, self._times, self._times[:, :1]), width
        weights = self._weights(self._times) * width
        self._scaled = self._backend.xp.asarray(self._unit * weights)[..., None]
        self._formed: MaybeArray = None

    def _images(self, matrices: list[FixedMatrix | Array], x: Array) -> Iterator[Array]:
        for matrix in matrices:
            if isinstance(matrix, FixedMatrix):
                yield matrix.apply(x.reshape(len(x), -1), self._backend).reshape(x.shape)
            else:
                yield (matrix @ x.transpose(1, 2, 0, 3)).transpose(2, 0, 1, 3)

    def _stages(self, x: Array, steps: slice) -> Iterator[Array]:
        """The argument of each stage of these steps from x, and last the steps' ends."""
        xp = self._backend.xp
        slopes, weights = xp.zeros((STAGES, *x.shape), complex), xp.asarray(tableau().weights)
        argument = x
        for s in range(STAGES):
            yield argument
            for j, image in enumerate(self._images(self._matrices, argument)):
                slopes[s] += self._scaled[j, s, steps] * image
            argument = x + _combined(weights[s, : s + 1], slopes)
        yield argument

    def _transposed(self, end: Array, steps: slice) -> Iterator[tuple[list[Array], Array]]:
        """From the last stage to the first: each M_j† κ, and the gradient at the steps' starts."""
        xp = self._backend.xp
        pulled, weights = xp.zeros((STAGES + 1, *end.shape), complex), xp.asarray(tableau().weights)
        pulled[0], start = end, end
        for k, s in enumerate(reversed(range(STAGES))):
            images = list(self._images(self._adjoints, _combined(weights[s:, s][::-1], pulled)))
            for j, image in enumerate(images):
                pulled[k + 1] += self._scaled[j, s, steps].conj() * image
            start = start + pulled[k + 1]
            yield images, start

    def _parts(self, entries: int) -> list[slice]:
        return even_parts(self._times.shape[1], max(1, _ENTRIES_AT_ONCE // entries))

    def _step_matrices(self, size: int) -> Array:
        """(steps, points, n, n)."""
        xp, found = self._backend.xp, []
        for part in self._parts(self._count * size**2):
            shape = size, part.stop - part.start, self._count, size
            *_, last = self._stages(xp.eye(size)[:, None, None] + xp.zeros(shape, complex), part)
            found.append(last.transpose(1, 2, 0, 3))
        return xp.concatenate(found)

    def forward(self, first: Array) -> Array:
        """The states (steps + 1, points, n, k), from the first of them."""
        size, count = first.shape[1], self._times.shape[1]
        states = self._backend.xp.empty((count + 1, *first.shape), complex)
        states[0] = first
        if size <= _LARGEST_FORMED and self._formed is None:
            self._formed = self._step_matrices(size)
        for k in range(count):
            if self._formed is None:
                *_, last = self._stages(_as_columns(states[k : k + 1]), slice(k, k + 1))
                states[k + 1] = last[:, 0].swapaxes(0, 1)
            else:
                states[k + 1] = self._formed[k] @ states[k]
        return states

    def backward(self, states: Array, last: Array) -> tuple[Array, np.ndarray]:
        """From the functions' gradients (points, n, functions x k) in the last of the states.

        Returns those in the first, and in the coefficients as (points, functions, coefficients).
        """
        xp, (count, _, size, columns) = self._backend.xp, states[1:].shape
        shape = len(self._matrices), STAGES, count, self._count, last.shape[2] // columns
        overlaps, ends = xp.empty(shape), xp.empty((count + 1, *last.shape), complex)
        ends[-1], parts = last, [slice(k, k + 1) for k in reversed(range(count))]
        if self._formed is not None:
            parts, transposes = self._parts(last.size)[::-1], dagger(self._formed)
            for k in reversed(range(count)):
                ends[k] = transposes[k] @ ends[k + 1]
        for part in parts:
            arguments = list(self._stages(_as_columns(states[part]), part))
            stages = self._transposed(_as_columns(ends[1:][part]), part)
            for s, (images, start) in zip(reversed(range(STAGES)), stages, strict=True):
                moved = (self._unit * arguments[s]).conj()[:, :, :, None]
                for j, image in enumerate(images):
                    products = image.reshape(size, -1, *shape[3:], columns) * moved
                    overlaps[j, s, part] = products.real.sum(axis=0).sum(axis=-1)
                ends[part.start] = start[:, 0].swapaxes(0, 1)
        return ends[0], self._pulled_back(self._backend.to_host(overlaps))

    def _pulled_back(self, overlaps: np.ndarray) -> np.ndarray:
        """From the gradients in each c_j, (terms, stages, steps, points, functions)."""
        drives, times = self._segment.drives, self._times
        each = np.moveaxis(overlaps * self._width[..., None], -1, 1)
        f = drives.values(self._inputs, times, np)
        of_drives, of_amplitudes = [np.zeros(each.shape[1:]) for _ in f], []
        for own, amplitude, (drive, *_) in zip(
            each, self._amplitudes, self._segment.terms, strict=True
        ):
            of_amplitudes.append(
                (own if drive == STATIC else own * f[drive]).sum(axis=(1, 2))[None]
            )
            if drive != STATIC:
                of_drives[drive] += own * amplitude
        of_inputs = drives.pulled_back(self._inputs, times, of_drives, overlaps.shape[-1])
        return np.concatenate([of_inputs, *of_amplitudes]).T


def _as_columns(states: Array) -> Array:
    return states.transpose(2, 0, 1, 3).copy()


def _combined(weights: Array, arrays: Array) -> Array:
    """Σ weights[k] arrays[k], as one real product."""
    rows = arrays[: len(weights)].reshape(len(weights), -1).view(float)
    return (weights @ rows).view(complex).reshape(arrays.shape[1:])

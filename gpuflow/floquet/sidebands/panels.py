"""Legendre series on panels of time, for any drive: with steps, kicks, kinks or narrow pulses.

A series is transformed exactly at any harmonic, so the panels need only follow P(t) itself. Where P
or a derivative jumps, the harmonics fall only as a power of k, and the jumps give the far ones.
"""

import math
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.polynomial import legendre

from gpuflow.backends.base import EPSILON, Array, ArrayModule, Backend
from gpuflow.backends.stacks import all_of, matmul, squared_modulus, sum_of
from gpuflow.floquet.sidebands.bath import Bath, Rates, Sums
from gpuflow.floquet.sidebands.sampling import Sampling

RADIANS = {8: 0.25, 24: 14.0}  # of the fastest beat, that a panel with so many nodes follows
_DERIVATIVES = 4  # whose jumps are counted, the value among them
_MOST_SIDEBANDS, _MOST_WEIGHTS = 2**16, 2**28
_LONGEST_REACH, _BANDS_IN_AN_OCTAVE = 256, 4
_COPIES = 8  # of the arrays of a block of harmonics
# The far harmonics are integrated between these powers of two times the last near one.
_OCTAVES = (-1, 0, 1, 2, 3, 5, 8, 12, 18, 28, 40, 60)


class Panels(Sampling):
    def __init__(self, start: Array, width: Array, order: int, backend: Backend) -> None:
        """The panels (points, panels) cover the period, and each has `order` nodes."""
        if all_of((start == start[:1]) & (width == width[:1])):
            start, width = start[:1], width[:1]
        nodes = backend.xp.asarray(legendre.leggauss(order)[0] + 1) / 2
        super().__init__(
            (start[..., None] + width[..., None] * nodes).reshape(len(start), -1), backend
        )
        self._start, self._width, self._order = start, width, order
        self.reach = min(2 * _near_harmonics(start.shape[1], order), _LONGEST_REACH)

    def take(self, rows: Array) -> Sampling:
        if len(self._start) == 1:
            return self
        return Panels(self._start[rows], self._width[rows], self._order, self.backend)

    def _series(self, periodic: Array) -> "_Series":
        count, size, _, _ = periodic.shape
        samples = periodic.swapaxes(1, 2).reshape(count, -1, self._order, size**2)
        coefficients = matmul(self.xp.asarray(_to_series(self._order)), samples, self.xp)
        return _Series(coefficients, self._start, self._width, self.backend)

    def harmonics(
        self, elements: Array, phases: Array, most: int, noise: Array
    ) -> tuple[Array, Array]:
        series = self._series(self.periodic(elements, phases))
        blocks = [series.harmonics(k) for k in series.blocks(np.arange(-most, most + 1))]
        return self.xp.concatenate(blocks, axis=2), series.truncation() <= noise

    def rates(self, elements: Array, phases: Array, bath: Bath) -> tuple[Rates, Array]:
        xp, diagonal = self.xp, elements.diagonal(0, 1, 3).real
        between = self._series(
            self.periodic(elements, phases) * (1 - xp.eye(phases.shape[1]))[:, None]
        )
        apart = self._series(
            (diagonal.swapaxes(1, 2)[..., None] - diagonal[:, None]) / math.sqrt(2) + 0j
        )
        is_resolved = xp.maximum(between.truncation(), apart.truncation()) <= bath.noise
        gaps = (phases[:, :, None] - phases[:, None]) * (bath.omega / math.tau)[:, None, None]
        sums, change, converged = _golden_rule(between, gaps, bath, is_resolved)
        dephasing, _, has_settled = _golden_rule(apart, 0 * gaps, bath, is_resolved)
        error = sums.error(bath.noise) + change
        return Rates(sums.value, error, dephasing.value, converged & has_settled), is_resolved


class _Series:
    """Coefficients (points, panels, order, a x b), on panels (points or 1, panels)."""

    def __init__(self, coefficients: Array, start: Array, width: Array, backend: Backend) -> None:
        self.coefficients, self.start, self.width = coefficients, start, width
        self.backend, self.xp = backend, backend.xp
        _, self.panels, self.order, pairs = coefficients.shape
        self.size = math.isqrt(pairs)

    def take(self, rows: Array) -> "_Series":
        start, width = (x[rows] if len(x) > 1 else x for x in (self.start, self.width))
        return _Series(self.coefficients[rows], start, width, self.backend)

    def _last_terms(self) -> Array:
        return abs(self.coefficients[:, :, -2:]).sum(axis=2)

    def truncation(self) -> Array:
        """About the most (points,) that further terms would change a harmonic."""
        return (self._last_terms() * self.width[..., None]).sum(axis=1).max(axis=1)

    def blocks(self, harmonics: np.ndarray) -> list[Array]:
        """The harmonics in parts that fit in memory."""
        entries = len(self.start) * self.panels * self.order + len(self.coefficients) * self.size**2
        length = max(1, self.backend.batch_bytes() // (16 * _COPIES * entries))
        return [
            self.xp.asarray(harmonics[k : k + length] * 1.0)
            for k in range(0, len(harmonics), length)
        ]

    def harmonics(self, k: Array) -> Array:
        """X (points, a, k, b)."""
        xp, count, k = self.xp, len(self.coefficients), k[:, None]
        start, width = self.start[:, None], self.width[:, None]
        weights = _legendre_transforms(math.pi * k * width, self.order, xp)
        weights *= (width * xp.exp(-1j * math.tau * k * (start + width / 2)))[..., None]
        flat = self.coefficients.reshape(count, -1, self.size**2)
        found = weights.reshape(len(start), len(k), -1) @ flat
        return found.reshape(count, len(k), self.size, self.size).swapaxes(1, 2)

    def asymptote(self, noise: Array, reach: int) -> Array:
        """The c (points, a, p, b) with which |X_k|², without its beats, tends to Σ c_p / k^(p + 2).

        By parts, X_k = Σ_edges exp(-2πikt) Σ_m J_m / (2πik)^(m + 1), where J_m is the jump of the
        m-th derivative. A jump that the panels' own errors could make is none.
        """
        xp, m = self.xp, self.xp.arange(_DERIVATIVES)[:, None]
        at_start, at_end = map(xp.asarray, _derivatives_at_ends(self.order))
        scale = (math.pi * self.width[..., None, None]) ** -m / math.tau
        after, before = (matmul(x, self.coefficients, xp) * scale for x in (at_start, at_end))
        rounding = 100 * EPSILON * abs(self.coefficients[:, :, 0]).max(axis=(1, 2), keepdims=True)
        doubt = (self._last_terms() + rounding)[:, :, None] * at_end.sum(axis=1)[:, None] * scale
        doubt = doubt + xp.roll(doubt, 1, axis=1) + noise[:, None, None, None] * float(reach) ** m
        jumps = after - xp.roll(before, 1, axis=1)
        jumps = xp.where(abs(jumps) <= doubt, 0.0, jumps) * (-1j) ** m
        terms = xp.zeros((len(jumps), 2 * _DERIVATIVES - 1, self.size**2))
        for k in range(_DERIVATIVES):
            terms[:, k : k + _DERIVATIVES] += (jumps[:, :, k, None] * jumps.conj()).real.sum(axis=1)
        return terms.reshape(len(terms), -1, self.size, self.size).swapaxes(1, 2)


def _near_harmonics(panels: int, order: int) -> int:
    """Those that the panels can follow, as a power of two."""
    return int(2 ** math.ceil(math.log2(max(8, panels * RADIANS[order] / math.pi))))


def _golden_rule(
    series: _Series, gaps: Array, bath: Bath, is_wanted: Array
) -> tuple[Sums, Array, Array]:
    """The sums, their last change, and where they converged. The near harmonics keep doubling.

    They are faded smoothly into the asymptote, since a sharp cut would leave the beats as an error.
    """
    xp = series.xp
    near = _near_harmonics(series.panels, series.order)
    asymptote = series.asymptote(bath.noise, near)
    sums, _ = _near_sums(series, gaps, bath, np.arange(-near, near + 1), math.inf)
    value, change = xp.full(gaps.shape, math.inf), xp.full(gaps.shape, math.inf)
    rows, converged = xp.arange(len(gaps)), xp.zeros(len(gaps), bool)
    is_first = True
    while len(rows):
        own, near = bath.take(rows), 2 * near
        octave = np.r_[-near : -near // 2, near // 2 + 1 : near + 1]
        more, faded = _near_sums(series, gaps[rows], own, octave, near)
        far, furthest = _far_sum(asymptote[rows], gaps[rows], own, near, xp)
        estimate = sums.value[rows] + faded + far
        change[rows], value[rows] = 2 * abs(estimate - value[rows]) + furthest, estimate
        change[rows] += _hidden_sum(asymptote[rows], own, near, xp)
        for total, part in zip(sums, more, strict=True):
            total[rows] += part
        converged[rows] = own.allows(change[rows], Sums(estimate, None, sums.weight[rows]), xp)
        # A sum that still grows at the furthest harmonics diverges.
        can_settle = own.allows(furthest, Sums(estimate, None, sums.weight[rows]), xp)
        has_room = near < _MOST_SIDEBANDS and near * series.panels * series.order < _MOST_WEIGHTS
        going_on = xp.flatnonzero(
            ~converged[rows] & is_wanted[rows] & (can_settle | is_first) & has_room
        )
        rows, series, is_first = rows[going_on], series.take(going_on), False
    return sums._replace(value=xp.maximum(value, 0.0)), change, converged


def _fading(ratio: Array, xp: ArrayModule) -> Array:
    """1 up to |ratio| = 1/2 and 0 from 1 on, with five continuous derivatives."""
    x = xp.clip(2 - 2 * abs(ratio), 0.0, 1.0)
    return sum_of(math.comb(11, j) * x**j * (1 - x) ** (11 - j) for j in range(6, 12))


def _near_sums(
    series: _Series, gaps: Array, bath: Bath, harmonics: np.ndarray, last: float
) -> tuple[Sums, Array]:
    """The sums over these harmonics, and the value again with its terms faded out at `last`."""
    xp = series.xp
    *totals, faded = xp.zeros((len(Sums._fields) + 1, *gaps.shape))
    for k in series.blocks(harmonics):
        powers = squared_modulus(series.harmonics(k))
        weights = bath.weights(gaps, k, powers, xp)
        for total, part in zip(totals, Sums.of(weights, powers, xp), strict=True):
            total += part
        faded += (weights * powers * _fading(k / last, xp)[:, None]).sum(axis=2)
    return Sums(*totals), faded


def _far_sum(
    asymptote: Array, gaps: Array, bath: Bath, near: int, xp: ArrayModule
) -> tuple[Array, Array]:
    """What the fading leaves out, as an integral over k; and its furthest part."""
    total = part = xp.zeros(gaps.shape)
    if not asymptote.size or abs(asymptote).max() == 0:
        return total, part
    # The rule changes with each doubling, so that a feature of S between its nodes shows.
    nodes, shares = legendre.leggauss(12 + near.bit_length() % 3)
    for low, high in pairwise(_OCTAVES):
        k = near * 2 ** (low + (high - low) * (nodes + 1) / 2)
        widths = shares * k * (high - low) * math.log(2) / 2 * (1 - _fading(k / near, np))
        k, widths = np.r_[k, -k], np.r_[widths, widths]
        inverse_powers = widths[:, None] * k[:, None] ** -(2.0 + np.arange(asymptote.shape[2]))
        powers = xp.asarray(inverse_powers) @ asymptote
        part = (bath.weights(gaps, xp.asarray(k), powers, xp) * powers).sum(axis=2)
        total = total + part
    return total, abs(part)


def _hidden_sum(asymptote: Array, bath: Bath, near: int, xp: ArrayModule) -> Array:
    """The most that a narrow line of S, which lies between the nodes of `_far_sum`, can add."""
    ends = near * 2 ** np.arange(0, _OCTAVES[-2], 1 / _BANDS_IN_AN_OCTAVE)
    orders = 1.0 + np.arange(asymptote.shape[2])
    integrals = -2 * np.diff(ends[:, None] ** -orders, axis=0) / orders  # of k^-(p + 2), both ways
    weights = xp.minimum(bath.hidden_between(ends, xp), 1e200) @ xp.asarray(integrals)
    return (weights[:, None, :, None] * abs(asymptote)).sum(axis=2)


@cache
def _to_series(order: int) -> np.ndarray:
    nodes, weights = legendre.leggauss(order)
    return np.asarray(
        (np.arange(order) + 0.5)[:, None] * legendre.legvander(nodes, order - 1).T * weights
    )


@cache
def _derivatives_at_ends(order: int) -> np.ndarray:
    """(2, derivatives, order): of each Legendre polynomial, at -1 and at 1."""
    derivatives = (legendre.legder(np.eye(order), m) for m in range(_DERIVATIVES))
    return np.array([legendre.legval([-1.0, 1.0], x) for x in derivatives]).transpose(2, 0, 1)


@cache
def _fine_rule(order: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = legendre.leggauss(order + 16)
    return nodes, legendre.legvander(nodes, order - 1) * weights[:, None] / 2


def _legendre_transforms(x: Array, order: int, xp: ArrayModule) -> Array:
    """(1/2) ∫ P_l(u) exp(-ixu) du = (-i)^l j_l(x), as (..., order).

    The recurrence of the spherical Bessel functions is stable only for |x| above l.
    """
    flat = x.ravel()
    found = xp.empty((len(flat), order), complex)
    small, large = xp.flatnonzero(abs(flat) < order), xp.flatnonzero(~(abs(flat) < order))
    nodes, weights = map(xp.asarray, _fine_rule(order))
    found[small] = xp.exp(-1j * flat[small, None] * nodes) @ weights.astype(complex)
    inverse = 1 / flat[large]
    bessel = [xp.cos(flat[large]) * inverse, xp.sin(flat[large]) * inverse]
    for degree in range(order - 1):
        bessel.append((2 * degree + 1) * inverse * bessel[-1] - bessel[-2])
    found[large] = xp.stack(bessel[1:], axis=1) * xp.asarray((-1j) ** (np.arange(order) % 4))
    return found.reshape(*x.shape, order)

"""Drive-induced resonances, as the departure of the modes from smoothly displaced states.

Away from a resonance a drive only displaces a bare state, by an amount that varies smoothly with
its frequency and amplitude. That state is fitted, and a mode that differs from it has hybridised.
The idea is that of D. K. Weiss's package `floquet`.
"""

import math

import numpy as np
import xarray
from scipy.interpolate import BSpline

from gpuflow.analysis import planes
from gpuflow.backends.stacks import squared_modulus
from gpuflow.report.opening import ResultOrPath, opened

# Along the frequency and the amplitude: the most points that are fitted, and pieces of the spline.
_FITTED, _PIECES = (32, 64), (3, 8)
_POINTS_PER_PIECE, _FEWEST_AMPLITUDES = 6, 8
_AMPLITUDES_AT_ONCE, _ROUNDS = 3, 2
_SAME_STATE = 0.7  # a mode with a smaller overlap is left out of the fit
_MISMATCH = 0.003  # at which a mode counts half
_ANCHOR = 1e-4  # the weight with which the state stays as it was, where no mode matches


def displaced_state_overlap(
    result: ResultOrPath, frequency: str, amplitude: str
) -> xarray.DataArray:
    """max_a |⟨displaced state|φ_a⟩|², for the state that starts as each level of the bare basis.

    One minus it is the map of the resonances that the drive induces.

    Args:
        result: A Floquet result with ``modes``, or the path of its store. Its basis must be that of
            the undriven levels.
        frequency: The name of an axis. It should not cross a one-photon resonance.
        amplitude: The name of an axis that starts at a weak drive.

    Returns:
        The overlap over all the axes and ``level``, which runs over the basis. It is NaN at a
        flagged point. A level is NaN throughout if the two weakest drives do not leave it nearly
        bare, and all are if there are fewer than 8 amplitudes.

    Example:
        >>> axes = {"omega": [3, 3.1, 3.2, 3.3], "A": {"start": 0, "stop": 0.5, "num": 10}}
        >>> qubit = {"workflow": "floquet", "sweep": axes, "save": "modes"}
        >>> qubit["hamiltonian"] = "sz/2 + A*cos(omega*t)*sx"
        >>> result = gpuflow.sweep(qubit, cluster="direct", quiet=True)
        >>> overlap = gpuflow.analysis.displaced_state_overlap(result, "omega", "A")
        >>> round(overlap.min().item(), 2)  # there is no resonance here
        1.0
    """
    with opened(result) as whole:
        over = frequency, amplitude
        data = planes.needed(whole, "modes", over, all_levels=True)
        sizes = {**{axis: data.sizes[axis] for axis in over}, "level": data.sizes["basis"]}
        found = planes.over_planes(data, over, _of_plane, sizes).transpose(*whole.status.dims, ...)
        bare = whole.drop_dims("level")
        return planes.labelled(found, bare, "displaced_state_overlap")


def _of_plane(plane: xarray.Dataset) -> np.ndarray | float:
    axes, size = plane.error.dims, plane.sizes["basis"]
    values = [plane[axis].values for axis in axes]
    if len(np.unique(values[1])) < _FEWEST_AMPLITUDES:
        return math.nan
    # Large systems are fitted on fewer points, which are held in memory.
    share = min(1, math.sqrt(4 * planes.MOST_BYTES / (16 * size**2 * math.prod(_FITTED))))
    orders = np.argsort(values[0]), np.argsort(abs(values[1]))
    fitted = [
        _evenly(x, max(2 * _FEWEST_AMPLITUDES, round(share * most)))
        for x, most in zip(orders, _FITTED, strict=True)
    ]
    splines = [
        _spline_basis(x, len(some), most)
        for x, some, most in zip(values, fitted, _PIECES, strict=True)
    ]
    modes = _good_modes(plane.isel(dict(zip(axes, fitted, strict=True))).compute())
    design = np.kron(*(spline[some] for spline, some in zip(splines, fitted, strict=True)))
    fits = np.stack([_fit(np.nan_to_num(modes), design, level) for level in range(size)], axis=1)
    fits = splines[1] @ fits.reshape(splines[0].shape[1], splines[1].shape[1], -1)
    found, first = [], 0
    for strip in planes.strips(plane, copies=6):
        weights = splines[0][first : (first := first + len(strip.error))]
        states = np.tensordot(weights, fits, 1).reshape(*strip.error.shape, size, size)
        overlaps = squared_modulus(states.conj() @ _good_modes(strip)).max(axis=3)
        found.append(np.minimum(overlaps / squared_modulus(states).sum(axis=3), 1))
    return np.concatenate(found)


def _evenly(order: np.ndarray, most: int) -> np.ndarray:
    return np.asarray(
        order[np.linspace(0, len(order) - 1, min(most, len(order))).round().astype(int)]
    )


def _good_modes(part: xarray.Dataset) -> np.ndarray:
    return np.asarray(part.vectors.values + 0 * part.error.values[..., None, None])


def _spline_basis(x: np.ndarray, fitted: int, most_pieces: int) -> np.ndarray:
    """(values, functions): the B-splines along an axis of which so many values are fitted."""
    degree, pieces = min(3, fitted // 2), int(np.clip(fitted // _POINTS_PER_PIECE, 1, most_pieces))
    if not np.ptp(x):
        return np.ones((len(x), 1))
    knots = np.pad(np.quantile(x, np.linspace(0, 1, pieces + 1)), degree, mode="edge")
    return np.asarray(BSpline.design_matrix(x, knots, degree).toarray())


def _fit(modes: np.ndarray, design: np.ndarray, level: int) -> np.ndarray:
    """The spline's coefficients (functions, basis), for modes (frequencies, amplitudes, basis, n).

    The fit advances from weak drive a few amplitudes at a time. Its state so far picks each point's
    mode and that mode's phase, which keeps it on its course across a resonance.
    """
    frequencies, amplitudes, size, _ = modes.shape
    weakest = squared_modulus(modes[:, :2, level]).max(axis=2)
    if not (weakest > _SAME_STATE).sum() > 0.75 * np.count_nonzero(weakest):
        return np.full((design.shape[1], size), math.nan, complex)
    states = np.zeros((frequencies, amplitudes, size), complex)
    states[..., level] = 1
    for end in np.repeat([*range(2, amplitudes, _AMPLITUDES_AT_ONCE), amplitudes], _ROUNDS):
        products = (states[:, :end, None].conj() @ modes[:, :end])[:, :, 0]
        best = abs(products).argmax(axis=2)[..., None]
        product = np.take_along_axis(products, best, axis=2)
        matched = np.take_along_axis(modes[:, :end], best[..., None], axis=3)[..., 0]
        overlap = squared_modulus(product)
        weights = np.full((frequencies, amplitudes, 1), _ANCHOR)
        is_same = overlap > _SAME_STATE
        weights[:, :end] = np.where(is_same, 1 / (1 + abs(1 - overlap) / _MISMATCH), _ANCHOR)
        states[:, :end] = np.where(
            is_same, matched * np.exp(-1j * np.angle(product)), states[:, :end]
        )
        weighted = design.T * weights.ravel()
        targets = weighted @ states.reshape(-1, size).view(float)
        coefficients = np.ascontiguousarray(np.linalg.lstsq(weighted @ design, targets)[0])
        states = (design @ coefficients).view(complex).reshape(states.shape)
        states /= np.linalg.norm(states, axis=2, keepdims=True)
        states[:, end:] = states[:, end - 1 : end]
    return coefficients.view(complex)

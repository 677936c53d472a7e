"""The Lindblad equation as a real linear system.

A density matrix ρ is held as the n² real numbers X = Re ρ + Im ρ, row by row. That loses nothing,
since Re ρ is symmetric and Im ρ antisymmetric, keeps norms and traces, and makes a product four
times as cheap.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from gpuflow.backends.base import Array
from gpuflow.expr.operators import Operator, add, kron
from gpuflow.expr.scalar import Scalar


def drift(hamiltonian: Operator, collapse: Sequence[Operator]) -> Operator:
    """G = -iH - Σ C†C/2."""
    losses = [(c.rearranged("dag") @ c).scaled(Scalar.of(-0.5)) for c in collapse]
    return add([hamiltonian.scaled(Scalar.of(-1j)), *losses])


def liouvillian(drift: Operator, collapse: Sequence[Operator]) -> Operator:
    """The generator of X, for ρ' = G ρ + ρ G† + Σ C ρ C†."""
    size, one = drift.size, Operator.identity(drift.size)
    pairs = [(drift, one), (one, drift), *((c, c) for c in collapse)]
    # Row by row, A ρ B† is kron(A, conj(B)) times ρ.
    on_rho = add([kron(a, b.rearranged("conj")) for a, b in pairs])
    entries = np.arange(size * size)
    swapped = entries.reshape(size, size).T.ravel()
    transpose = Operator.of(sparse.csr_array((np.ones(size * size), (entries, swapped))))
    return add([on_rho.rearranged("real"), on_rho.rearranged("imag") @ transpose])


def density_matrices(x: Array) -> Array:
    """ρ = ((1 + i) X + (1 - i) Xᵀ) / 2, from (batch, n²) to (batch, n, n)."""
    size = math.isqrt(x.shape[1])
    square = x.reshape(-1, size, size)
    return ((1 + 1j) * square + (1 - 1j) * square.swapaxes(1, 2)) / 2


def trace_weights(observable: Array) -> Array:
    """For matrices O (..., n, n), the weights (..., n²) whose product with X is tr(O ρ)."""
    weights = ((1 + 1j) * observable.swapaxes(-1, -2) + (1 - 1j) * observable) / 2
    return weights.reshape(*observable.shape[:-2], -1)


def as_real_vectors(states: Array) -> Array:
    """X (batch, n²), from kets (batch, n) or density matrices (batch, n, n)."""
    if states.ndim == 2:
        states = states[:, :, None] * states[:, None].conj()
    return (states.real + states.imag).reshape(len(states), -1)

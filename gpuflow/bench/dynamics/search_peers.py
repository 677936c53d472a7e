"""The pulses of `bench search` in other packages. Times are those of the solver's own call."""

import math
import os
from typing import Any

import numpy as np

from gpuflow.bench.dynamics.floquet_peers import timed

LEVELS, DRAG_LENGTH = 4, 20
PULSE_LENGTH, PULSE_ANHARMONICITY, DETUNINGS = 40, -0.2, (-0.01, 0.0, 0.01)


def _drag(anharmonicity: float, amp: float, beta: float) -> Any:
    import qutip as q

    a, size, rate = q.destroy(LEVELS), amp * math.pi / (2 * DRAG_LENGTH), math.tau / DRAG_LENGTH
    quadrature = -size * beta / (anharmonicity * DRAG_LENGTH)
    return [
        math.pi * anharmonicity * a.dag() ** 2 * a**2,
        [a + a.dag(), lambda t: size * (1 - math.cos(rate * t))],
        [1j * (a.dag() - a), lambda t: quadrature * math.sin(rate * t)],
    ]


def _infidelity(u: Any) -> Any:
    """Of an X gate on the lowest two levels, from propagators (..., n, n)."""
    overlap, block = u[..., 0, 1] + u[..., 1, 0], u[..., :2, :2]
    return 1 - (overlap * overlap.conj() + (block * block.conj()).sum(axis=(-2, -1))).real / 6


def gate_by_qutip(
    anharmonicity: float, amp: float, beta: float, tolerance: float, loss: float = 0
) -> tuple[float, float]:
    """The seconds and the infidelity."""
    import qutip as q

    a, hamiltonian = q.destroy(LEVELS), _drag(anharmonicity, amp, beta)
    jumps = [math.sqrt(loss) * x for x in (a, a.dag() * a)] if loss else None
    options = {"atol": tolerance, "rtol": tolerance, "nsteps": 10**6}
    seconds, found = timed(
        lambda: q.propagator(hamiltonian, DRAG_LENGTH, jumps, options=options).full()
    )
    if not loss:
        return seconds, float(_infidelity(found))
    # QuTiP stacks a density matrix by columns, so this is the image of |i⟩⟨j| at [b, a, j, i].
    images = found.reshape((LEVELS,) * 4)[:2, :2, :2, :2]
    total = np.einsum("jiji", images[::-1, ::-1]) + np.einsum("aaii", images)
    return seconds, float(1 - total.real / 6)


def drag_by_scipy(anharmonicity: float, tolerance: float) -> tuple[float, np.ndarray]:
    """The seconds, and the amplitude and quadrature that are found."""
    from scipy.optimize import minimize

    def infidelity(x: np.ndarray) -> float:
        return gate_by_qutip(anharmonicity, x[0], x[1], tolerance)[1]

    options = {"eps": 1e-6, "ftol": 1e-12, "gtol": 1e-8}
    given = {"method": "L-BFGS-B", "bounds": [(0.5, 1.5), (-2, 2)], "options": options}
    infidelity(start := np.array([0.9, 0]))
    return timed(lambda: minimize(infidelity, start, **given).x)


def gradient_by_dynamiqs(controls: np.ndarray, runs: int) -> list[tuple[float, Any]]:
    """Of the mean infidelity, after a run that compiles. Call it in a process of its own."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import dynamiqs as q
    import jax

    q.set_precision("double")
    q.set_progress_meter(False)
    a, times = q.destroy(LEVELS), np.linspace(0, PULSE_LENGTH, len(controls) // 2 + 1)
    anharmonic = math.pi * PULSE_ANHARMONICITY * a.dag() @ a.dag() @ a @ a
    static = q.stack([detuning * a.dag() @ a + anharmonic for detuning in DETUNINGS])

    def infidelity(x: Any) -> Any:
        first, second = x.reshape(2, -1)
        drives = q.pwc(times, first, a + a.dag()) + q.pwc(times, second, 1j * (a.dag() - a))
        method = q.method.Tsit5(rtol=1e-8, atol=1e-8)
        found = q.sepropagator(static + drives, times[[0, -1]], method=method)
        return _infidelity(found.propagators.to_jax()[:, -1]).mean()

    gradient = jax.jit(jax.grad(infidelity))
    return [timed(lambda: np.asarray(gradient(controls))) for _ in range(1 + runs)][1:]

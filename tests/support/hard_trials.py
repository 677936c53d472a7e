"""Random systems in which a small error of the map has a large effect, with their exact answers."""

from contextlib import nullcontext

import numpy as np
from campaign import POINTS_PER_SYSTEM, Drive, Outcome, eager_interpolation, exact_propagator
from reference import SX, SY, SZ, integrate
from scipy.linalg import matrix_balance

import gpuflow

COSINE = Drive("cos(2*pi*t)", lambda t: np.cos(2 * np.longdouble(np.pi) * t), 7)


def _swept(backend, **keys):
    return gpuflow.sweep(keys, backend=backend, cluster="direct", quiet=True)


def _distances(found, exact):
    """From each number that is known to the nearest exact one."""
    return np.nan_to_num(abs(found[:, None] - exact).min(axis=1))


def _skewed_chain(rng):
    """A chain with reciprocal hopping, a drive, and what makes both far from normal."""
    size = rng.integers(2, 25)
    hopping = rng.choice([1, 1j]) * np.diag(rng.uniform(0.2, 1, size - 1), 1)
    static = hopping + hopping.T - np.diag(rng.uniform(0, 10 ** rng.uniform(-2, 1.3), size))
    coupling = rng.choice([1, 1j]) * np.diag(rng.uniform(-2, 2, size))
    units = np.geomspace(1, 10 ** rng.uniform(0, 12), size)
    # Balancing would undo the skew in the basis of the sites, and cannot in a random one.
    turn = np.linalg.qr(rng.standard_normal((size, size)))[0] if rng.integers(2) else np.eye(size)
    return static, coupling, lambda x: turn @ (x * units / units[:, None]) @ turn.T, units[-1]


def non_normal_generator(seed, backend):
    rng = np.random.default_rng([seed, 2])
    static, coupling, skewed, skew = _skewed_chain(rng)
    tolerance, amplitudes = 10 ** rng.uniform(-10, -4), rng.uniform(0, 2, POINTS_PER_SYSTEM)
    if np.linalg.norm(skewed(static), 2) > 300:  # such a chain would only take long
        return non_normal_generator(seed + 10**6, backend)
    result = _swept(
        backend,
        workflow="floquet",
        parameters={"T": 1},
        operators={"A": skewed(static), "B": skewed(coupling)},
        sweep={"g": amplitudes},
        generator=f"A + g*{COSINE.text}*B",
        tolerance=tolerance,
    )
    outcomes = []
    for k, amplitude in enumerate(amplitudes):
        exact = np.linalg.eigvals(exact_propagator(1j * static, 1j * amplitude * coupling, COSINE))
        point, largest = result.isel(g=k), abs(exact).max()
        of_exponent = np.exp(point.exponent.values)
        off = max(
            _distances(point.multiplier.values, exact).max() / largest,
            np.nan_to_num(_distances(of_exponent, exact) / abs(of_exponent)).max(),
            abs(abs(point.multiplier.values[0]) / largest - 1),
        )
        description = f"non-normal seed {seed}, n = {len(static)}, skew {skew:.1e}"
        outcomes.append(Outcome(description, tolerance, point.status == 1, tolerance**0.5, off))
    return outcomes


def non_normal_matrix(seed, backend):
    rng = np.random.default_rng([seed, 3])
    static, coupling, skewed, skew = _skewed_chain(rng)
    exact = [static + g * coupling for g in rng.uniform(0, 2, POINTS_PER_SYSTEM)]
    stack = np.array([skewed(x) for x in exact], rng.choice([np.complex64, np.complex128]))
    result, outcomes = _swept(backend, workflow="eig", input=stack), []
    for k, matrix in enumerate(stack):
        own = exact[k]
        if stack.dtype == np.complex64:  # then rounding has made it another matrix
            own = matrix_balance(matrix.astype(complex))[0]
        off = _distances(result.eigenvalue.values[k], np.linalg.eigvals(own)).max()
        promised = float(result.error[k]) * np.linalg.norm(matrix, 2)
        description = f"matrix seed {seed}, n = {len(matrix)}, {stack.dtype}, skew {skew:.1e}"
        outcomes.append(Outcome(description, 1e-6, result.status[k] == 1, promised, off))
    return outcomes


def close_levels(seed, backend):
    """A narrow Rabi resonance, seen from a frame that rocks, beside a driven spectator."""
    rng = np.random.default_rng([seed, 4])
    tolerance, rocking, width = 10 ** rng.uniform([-10, -2, -10], [-4, 0.3, -3])
    # With these the detuning is exactly what is written.
    detunings = np.round(np.linspace(-3, 3, 101) * width * 2.0**50) / 2.0**50
    if not (is_fine := seed % 3 == 0):
        detunings = rng.choice(detunings, POINTS_PER_SYSTEM, replace=False)
    qubit = f"(1 + d)/2*Z + {width}/2*(cos(t)*sx + sin(t)*Y) + {rocking}*cos(t)*sx"
    spectator = rng.choice(
        ["0*sz", "0.31*sz + cos(t)*sx", "0.11*jz(1)^2 + 0.23*jz(1) + sin(t)*jx(1)"]
    )
    one = f"eye({3 if 'jz' in spectator else 2})"
    with eager_interpolation() if is_fine else nullcontext():
        result = _swept(
            backend,
            workflow="floquet",
            parameters={"omega": 1, "angle": f"{2 * rocking}*sin(t)"},
            operators={"Z": "cos(angle)*sz - sin(angle)*sy", "Y": "cos(angle)*sy + sin(angle)*sz"},
            sweep={"d": np.sort(detunings)},
            hamiltonian=f"kron({qubit}, {one}) + kron(eye(2), {spectator})",
            expect={"start": f"kron(sz, {one})"},
            average={"mean": f"kron(Z, {one})"},
            tolerance=tolerance,
        )
    outcomes = []
    for k in rng.choice(len(detunings), POINTS_PER_SYSTEM, replace=False):
        point = result.isel(d=k)
        exact = abs(float(point.d)) / np.hypot(float(point.d), width)
        off = abs(abs(np.array([point.start, point["mean"]])) - exact).max()
        description = f"close seed {seed}, width {width:.1e}, d = {float(point.d):.1e}, {spectator}"
        outcomes.append(Outcome(description, tolerance, point.status == 1, tolerance**0.5, off))
    return outcomes


def slow_decay(seed, backend):
    """The Bloch equations, in the rotating frame or in the laboratory's, and in any basis."""
    rng = np.random.default_rng([seed, 5])
    tolerance, drive, detuning = 10 ** rng.uniform([-11, -2, -2], [-4, 2, 2])
    rates, is_driven = 10 ** rng.uniform(-12, -1, POINTS_PER_SYSTEM), seed % 2
    turn = np.linalg.qr(rng.standard_normal((2, 2)) + 1j * rng.standard_normal((2, 2)))[0]
    turn = turn if rng.integers(2) else np.eye(2)
    x, y, z = (turn @ pauli @ turn.conj().T for pauli in (SX, SY, SZ))
    result = _swept(
        backend,
        workflow="floquet",
        parameters={"omega": 1, "w": is_driven},
        operators={"X": x, "Y": y, "Z": z},
        sweep={"rate": rates},
        hamiltonian=f"({detuning} + w)/2*Z + {drive}/2*(cos(w*t)*X + sin(w*t)*Y)",
        collapse=["sqrt(rate)*(X - 1j*Y)/2"],
        tolerance=tolerance,
    )
    outcomes = []
    for k, rate in enumerate(rates):
        unsaturated = 4 * detuning**2 + rate**2
        bloch = -4 * drive * detuning * x + 2 * drive * rate * y - unsaturated * z
        exact, point = (np.eye(2) + bloch / (unsaturated + 2 * drive**2)) / 2, result.isel(rate=k)
        off = np.linalg.norm(point.steady_state.values - exact)
        description = (
            f"slow seed {seed}, rate {rate:.1e}, drive {drive:.2g}, detuning {detuning:.2g}"
        )
        outcomes.append(Outcome(description, tolerance, point.status == 1, float(point.error), off))
    return outcomes


def ladder_steady_state(hamiltonian, jumps):
    """Of a constant Lindblad equation, refined in extended precision."""
    one = np.eye(len(hamiltonian), dtype=np.clongdouble)
    lossy = hamiltonian - 0.5j * sum(c.T @ c for c in jumps)
    system = -1j * (np.kron(lossy, one) - np.kron(one, lossy.conj()))
    system += sum(np.kron(c, c) for c in jumps)
    system[0] = one.ravel()
    state, wanted = np.zeros_like(system[0]), np.eye(len(system))[0]
    for _ in range(5):
        state += np.linalg.solve(system.astype(complex), (wanted - system @ state).astype(complex))
    return state.reshape(one.shape)


def interpolated_slow_decay(seed, backend):
    """A Kerr oscillator under a rotating drive, so weakly damped that its nodes meet rounding."""
    rng = np.random.default_rng([seed, 7])
    size, kerr, width = int(rng.integers(2, 5)), rng.uniform(0, 0.1), 10 ** rng.uniform(-3, -1)
    tolerance, margin, drive, dephasing = 10 ** rng.uniform([-10, -1, -3, -1], [-6, 1.5, -1, 1])
    rate = min(0.1, margin * 1e-13 / tolerance)
    axes = {"omega": 1 + width * np.linspace(-1, 1, 41), "g": drive * np.linspace(0, 1, 30)}
    with eager_interpolation():
        result = _swept(
            backend,
            workflow="floquet",
            operators={"a": f"destroy({size})", "N": f"number({size})"},
            sweep=axes,
            hamiltonian=f"N - {kerr}*N*(N - 1) + g*(exp(1j*omega*t)*a + exp(-1j*omega*t)*dag(a))",
            collapse=[f"{rate**0.5}*a", f"{dephasing * rate**0.5 / 3}*N"],
            tolerance=tolerance,
        )
    levels = np.arange(size, dtype=np.longdouble)
    a, outcomes = np.diag(np.sqrt(levels[1:]), 1), []
    jumps = rate**0.5 * a, dephasing * rate**0.5 / 3 * np.diag(levels)
    how = "interpolated" if any("Chebyshev" in x for x in result.solvers) else "stepped"
    for i, j in [(20, 1), *rng.integers([41, 30], size=(POINTS_PER_SYSTEM - 1, 2))]:
        static = np.diag((1 - axes["omega"][i]) * levels - kerr * levels * (levels - 1))
        exact, point = (
            ladder_steady_state(static + axes["g"][j] * (a + a.T), jumps),
            result.isel(omega=i, g=j),
        )
        off = float(np.linalg.norm(point.steady_state.values - exact))
        description = f"{how} seed {seed}, n = {size}, rate {rate:.1e}, point {i}, {j}"
        outcomes.append(Outcome(description, tolerance, point.status == 1, float(point.error), off))
    return outcomes


def aperiodic_drive(seed, backend):
    """What does not repeat must be refused, unless it is too weak or too late to matter."""
    rng, outcomes = np.random.default_rng([seed, 6]), []
    for _ in range(POINTS_PER_SYSTEM):
        tolerance, size, width = 10 ** rng.uniform([-8, -11, -4], [-3, -1, 0.5])
        periods = int(rng.integers(2, 9))
        late = rng.uniform(1, 1.2 * periods)
        text, drive = [
            (f"cos(2*pi*t) + {size / width}*exp(-((t - {late})/{width})^2)", lambda t, a=size / width, c=late, w=width: np.cos(2 * np.pi * t) + a * np.exp(-(((t - c) / w) ** 2))),
            (f"cos(2*pi*t + {size}*t^2)", lambda t, a=size: np.cos(2 * np.pi * t + a * t**2)),
            (f"cos(2*pi*t)*cos({size**0.5}*t)", lambda t, a=size**0.5: np.cos(2 * np.pi * t) * np.cos(a * t)),
            (f"cos({2 * np.pi + size}*t)", lambda t, w=2 * np.pi + size: np.cos(w * t)),
            (f"cos(2*pi*t)*(1 + {size}*max(t - {late}, 0))", lambda t, a=size, c=late: np.cos(2 * np.pi * t) * (1 + a * max(t - c, 0))),
        ][rng.integers(5)]  # fmt: skip
        keys = {"parameters": {"T": 1}, "hamiltonian": f"pi*sz + ({text})*sx", "initial": [1, 0]}
        try:
            point = _swept(
                backend,
                workflow="evolve",
                **keys,
                periods=[periods],
                save="state",
                tolerance=tolerance,
            )
        except gpuflow.WorkflowError as refusal:
            if "repeat: true" not in str(refusal):
                raise
            outcomes.append(Outcome(text, tolerance, False, np.nan, np.nan))
            continue
        around = np.clip(late + width * np.array([-6, -2, 0, 2, 6]), 0, periods)
        times = sorted({*range(periods + 1), *around})
        exact = integrate(lambda t, f=drive: np.pi * SZ + f(t) * SX, *times)[:, 0]
        off = np.linalg.norm(point.state.values[0] - exact)
        outcomes.append(
            Outcome(f"seed {seed}, {text}", tolerance, point.status == 1, tolerance, off)
        )
    return outcomes


HARD_TRIALS = {
    "non-normal-generators": non_normal_generator,
    "non-normal-matrices": non_normal_matrix,
    "close-levels": close_levels,
    "slow-decay": slow_decay,
    "fine-slow-decay": interpolated_slow_decay,
    "aperiodic": aperiodic_drive,
}

"""Random open systems, with their exact evolutions, steady states, rates and spectra."""

import itertools
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
from campaign import KINDS, POINTS_PER_SYSTEM, Outcome
from reference import SZ, random_hermitian, site, superoperator
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import gpuflow

_REFERENCE_ERROR = 2e-11  # of adaptive steps


@contextmanager
def as_if_large(elimination=True):
    """Small systems then take the ways of large ones."""
    changes = {
        "gpuflow.limits.SUPEROPERATOR_LEVELS": 1,
        "gpuflow.workloads.steady.workload._LARGEST_FORMED": 0,
        "gpuflow.steady.decay_rates.ALL_AT_ONCE": 9,
        "gpuflow.steady.bands._ONE_BLOCK": 1,
    } | ({} if elimination else {"gpuflow.steady.costs._MOST_KEPT_ENTRIES": 0})
    with ExitStack() as stack:
        for name, value in changes.items():
            stack.enter_context(mock.patch(name, value))
        yield


def _swept(backend, elimination=True, **keys):
    with as_if_large(elimination):
        return gpuflow.sweep(keys, backend=backend, cluster="direct", quiet=True)


def lowering(size):
    return np.diag(np.sqrt(np.arange(1, size)), 1)


def _oscillator(rng, largest):
    a = lowering(rng.integers(2, largest + 1))
    count = a.T @ a
    hamiltonian = rng.uniform(-1, 3) * count - 10 ** rng.uniform(-2, -0.3) * count @ count
    jumps = [a, *[10 ** rng.uniform(-2, -0.3) * x for x in (a.T, count, a @ a) if rng.integers(2)]]
    return hamiltonian, a, jumps


def _spins(rng, largest):
    length = rng.integers(2, int(np.log2(largest)) + 1)
    downs = [site(np.array([[0, 1.0], [0, 0]]), i, length) for i in range(length)]
    fields = rng.uniform(-1, 1, length) if rng.integers(2) else np.ones(length)
    hamiltonian = sum(h * site(SZ, i, length) for i, h in enumerate(fields))
    coupling = rng.choice([0, 1.0]) * rng.uniform()
    hamiltonian += sum(coupling * (a.T @ b + b.T @ a) for a, b in itertools.pairwise(downs))
    # Identical spins that decay only together keep their total spin.
    return hamiltonian, sum(downs), downs if rng.integers(3) else [sum(downs)]


def _three_levels(rng, largest):
    """Two ground levels, which may have a dark combination or be linked only weakly."""
    one = np.eye(3)
    first, second = np.outer(one[0], one[1]), np.outer(one[2], one[1])
    hamiltonian = np.diag([0, rng.uniform(-1, 1), rng.choice([0, 10 ** rng.uniform(-6, 0)])])
    link = rng.choice([0, 1, 10 ** rng.uniform(-6, 0)])
    return hamiltonian, first + link * second, [first, rng.choice([0, 1, link]) * second]


def _qubit_and_cavity(rng, largest):
    levels = rng.integers(2, largest // 2 + 1)
    a, b = np.kron(np.eye(2), lowering(levels)), np.kron(lowering(2), np.eye(levels))
    coupling = 10 ** rng.uniform(-2, 0) * (a.T @ b + b.T @ a)
    hamiltonian = rng.uniform(-0.5, 0.5) * a.T @ a + rng.uniform(-5, 5) * b.T @ b + coupling
    return hamiltonian, a, [a, rng.choice([0, 10 ** rng.uniform(-3, 0)]) * b]


# Each gives H, a lowering operator that is driven, and the jumps. H conserves the excitations.
MODELS = (_oscillator, _spins, _three_levels, _qubit_and_cavity)


def _excitations(hamiltonian, lower):
    """The diagonal of an N with [N, H] = 0 and [N, a] = -a."""
    rows, columns = np.nonzero(abs(lower) + abs(hamiltonian))
    steps = np.eye(len(lower))[columns] - np.eye(len(lower))[rows]
    counts = np.linalg.lstsq(steps, 1.0 * (lower[rows, columns] != 0))[0]
    return np.round(counts - counts[0], 9)


def exact_steady_state(generator):
    """Refined in extended precision, with what rounding leaves of it. None if it is not unique."""
    size = round(len(generator) ** 0.5)
    values = np.linalg.svd(generator.astype(complex), compute_uv=False)
    if values[-2] <= 1e-15 * values[0]:
        return None, 0
    system, state = generator.copy(), np.zeros_like(generator[0])
    system[0], wanted = np.eye(size).ravel(), np.eye(len(system))[0]
    for _ in range(8):
        state += np.linalg.solve(system.astype(complex), (wanted - system @ state).astype(complex))
    return state.reshape(size, size).astype(complex), np.finfo(np.longdouble).eps * values[
        0
    ] / values[-2]


def _steady_trial(seed, backend, largest, is_driven, has_more):
    """In a frame that turns with the drive each system is constant, which gives the answers."""
    rng = np.random.default_rng([seed, 8])
    hamiltonian, a, jumps = MODELS[seed % len(MODELS)](rng, largest)
    drive, omega = 10 ** rng.uniform(-1.5, 0.3), is_driven * rng.uniform(3, 8)
    tolerance, weakest = 10 ** rng.uniform(-10, -4), -3 if has_more else -6 if is_driven else -9
    rates = 10 ** rng.uniform(weakest, 0.5, POINTS_PER_SYSTEM) * (
        rng.random(POINTS_PER_SYSTEM) > 0.05
    )
    count = min(rng.integers(1, 5), len(a) ** 2 - 1)
    frequencies, delays = np.array([-1.3, 0, 0.4]), np.array([0, 2.1, 0.3])
    more = {
        "slowest": int(count),
        "emission": {"light": "a"},
        "frequencies": omega + frequencies,
        "correlation": {"field": ["dag(a)", "a", 1]},
        "delays": delays,
    }
    turning = f"exp(1j*{omega}*t)" if is_driven else "1"
    result = _swept(
        backend,
        elimination=bool(rng.integers(2)),
        workflow="steady",
        parameters={"omega": omega},
        operators={"H": hamiltonian + omega * np.diag(_excitations(hamiltonian, a)), "a": a},
        sweep={"rate": rates},
        hamiltonian=f"H + {drive}*({turning}*a + dag({turning}*a))",
        collapse=[f"sqrt(rate)*{x.tolist()}" for x in jumps],
        save="state",
        average={"count": "dag(a)*a"},
        tolerance=tolerance,
        **(more if has_more else {}),
    )
    outcomes, size = [], np.linalg.norm(a) / len(a) ** 0.5
    for k, rate in enumerate(rates):
        own = [np.sqrt(np.longdouble(rate)) * x for x in jumps]
        generator = superoperator(hamiltonian.astype(np.clongdouble) + drive * (a + a.T), own)
        (exact, doubt), point = exact_steady_state(generator), result.isel(rate=k)
        off, estimate = np.inf, float(point.error + doubt)
        if exact is not None and point.status == 1:
            off = np.linalg.norm(point.state.values - exact)
            others = [abs(point["count"] - np.trace(a.T @ a @ exact)) / np.linalg.norm(a.T @ a)]
            if has_more:
                generator, typical = (
                    generator.astype(complex),
                    rate * np.square(jumps).sum() / len(a),
                )
                slowest = np.sort(-np.linalg.eigvals(generator).real)[1 : count + 1]
                others.append(abs(point.decay_rate - slowest).max() / max(slowest[-1], typical))
                source = (a @ exact - np.trace(a @ exact) * exact).ravel()
                shifted = generator + np.outer(exact.ravel(), np.eye(len(a)).ravel())
                solves = (
                    np.linalg.solve(1j * x * np.eye(len(source)) - shifted, source)
                    for x in frequencies
                )
                light = np.array([2 * np.vdot(a, x).real for x in solves])
                others.append(abs(point.light - light).max() / max(light.max(), size**2 / typical))
                carried = (expm(generator * x) @ (exact @ a.T).ravel() for x in delays)
                field = np.array([np.vdot(a.T, x) for x in carried]) * np.exp(-1j * omega * delays)
                others.append(abs(point.field - field).max() / max(abs(field).max(), size**2))
            # The other results must be within the tolerance, and so count in units of the error.
            off = max(off, float(max(others)) / tolerance * estimate)
        description = (
            f"steady seed {seed}, n = {len(a)}, rate {rate:.1e}, tolerance {tolerance:.0e}"
        )
        outcomes.append(Outcome(description, tolerance, bool(point.status == 1), estimate, off))
    return outcomes


def static_steady_state(seed, backend, largest=16):
    return _steady_trial(seed, backend, largest, is_driven=False, has_more=False)


def periodic_steady_state(seed, backend, largest=12):
    return _steady_trial(seed, backend, largest, is_driven=True, has_more=False)


def rates_and_spectra(seed, backend, largest=16):
    return _steady_trial(seed, backend, largest, is_driven=seed % 3 == 0, has_more=True)


def open_evolution(seed, backend, largest=16):
    rng = np.random.default_rng([seed, 9])
    drive = KINDS[seed % len(KINDS)](rng)
    hamiltonian, a, jumps = MODELS[rng.integers(len(MODELS))](rng, largest)
    hamiltonian = hamiltonian + rng.choice([0, 30]) * np.diag(_excitations(hamiltonian, a))
    hamiltonian = hamiltonian + rng.choice([0, 0, 5]) * random_hermitian(rng, len(a))
    jumps = [10 ** rng.uniform(-2, 0.5) * x for x in jumps]
    tolerance, amplitudes = 10 ** rng.uniform(-9, -3), 10 ** rng.uniform(-2, 0.7, POINTS_PER_SYSTEM)
    start, periods = np.eye(len(a))[rng.integers(len(a))], int(rng.integers(1, 6))
    result = _swept(
        backend,
        workflow="evolve",
        parameters={"T": 1},
        operators={"H": hamiltonian, "V": a + a.T},
        sweep={"A": amplitudes},
        hamiltonian=f"H + A*({drive.text})*V",
        collapse=jumps,
        repeat=drive.is_single,
        initial=start,
        periods=periods,
        save="state",
        tolerance=tolerance,
    )
    static, coupling, outcomes = superoperator(hamiltonian, jumps), superoperator(a + a.T, []), []
    for k, amplitude in enumerate(amplitudes):
        point, state, off = result.isel(A=k), np.outer(start, start).ravel() + 0j, 0

        def slope(t, x, amplitude=amplitude):
            return static @ x + amplitude * float(drive.value(t)) * (coupling @ x)

        for period in range(1, periods + 1):
            for span in itertools.pairwise(sorted(map(float, (0, *drive.edges, 1)))):
                options = {"rtol": 3e-14, "atol": 1e-15, "max_step": 1 / drive.frequency}
                state = solve_ivp(slope, span, state, "DOP853", **options).y[:, -1]
            off = max(off, np.linalg.norm(point.state.values[period].ravel() - state))
        description = f"evolution seed {seed}, n = {len(a)}, A = {amplitude:.3g}, {drive.text}"
        estimate = float(point.error) + _REFERENCE_ERROR
        outcomes.append(Outcome(description, tolerance, bool(point.status == 1), estimate, off))
    return outcomes


OPEN_TRIALS = {
    "open-evolution": open_evolution,
    "steady": static_steady_state,
    "periodic-steady": periodic_steady_state,
    "rates-and-spectra": rates_and_spectra,
}

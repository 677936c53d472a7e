"""The Lindblad equation on ρ itself: its actions, its steps, and `evolve` through them."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from commands import sweep
from open_trials import as_if_large, lowering, open_evolution
from reference import SX, SZ, random_hermitian, superoperator
from scipy.linalg import expm

import gpuflow
from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.density.actions import DenseAction, SparseAction
from gpuflow.dynamics.density.entries import Entries
from gpuflow.dynamics.density.fused import FusedAction
from gpuflow.dynamics.dissipative.lindblad import drift
from gpuflow.expr.grid import Grid
from gpuflow.expr.operators import Operator
from gpuflow.expr.points import Points

CHAIN = {
    "workflow": "evolve",
    "parameters": {"L": 4, "omega": 4},
    "hamiltonian": "chain(L, sz, sz) + (0.8 + 0.6*cos(omega*t))*chain(L, sx)",
    "collapse": "[sqrt(0.05)*site(sm, i, L) for i in range(L)]",
    "initial": "ket(2^L, 0)",
    "periods": 1,
    "expect": {"z": "chain(L, sz)/L"},
}


def run(backend, workflow, **changes):
    return gpuflow.sweep(workflow | changes, backend=backend, cluster="direct", quiet=True)


def assert_acts(kind, backend, size, is_hermitian):
    """One action and one step, for two points of three columns."""
    rng = np.random.default_rng(size)

    def sparse():
        return random_hermitian(rng, size) * (rng.random((size, size)) < 2 / size)

    hamiltonian, jumps = sparse(), [sparse(), np.zeros((size, size)), lowering(size) / size]
    hamiltonian = hamiltonian + hamiltonian.conj().T
    operators = list(map(Operator.of, jumps))
    entries = Entries([drift(Operator.of(hamiltonian), operators), *operators])
    (values,) = entries.coefficients(Points(Grid(()), np.zeros(2, int), CPU))
    lengths, xp = np.array([0.01, 0.02]), backend.xp
    values *= np.where(entries.operator, np.sqrt(lengths)[:, None], lengths[:, None])
    states = rng.standard_normal((2, 3, size, size, 2)) @ [1, 1j]
    states += is_hermitian * states.swapaxes(2, 3).conj()
    action = kind(entries, backend)
    (table,) = action.tables(xp.asarray(values)[None])
    found = [
        action.apply(table, xp.asarray(states), is_hermitian),
        action.stepped(xp.asarray(states), iter([table] * 12), [0], is_hermitian),
    ]
    all_jumps, lossy = np.array(jumps), -1j * hamiltonian - sum(c.conj().T @ c for c in jumps) / 2
    terms = [states]
    for order in range(1, 12):
        x = terms[-1] * lengths[:, None, None, None] / order
        jumped = sum(c @ x @ c.conj().T for c in all_jumps)
        terms.append(lossy @ x + x @ lossy.conj().T + jumped)
    np.testing.assert_allclose(backend.to_host(found[0]), terms[1], atol=1e-14)
    np.testing.assert_allclose(backend.to_host(found[1]), sum(terms), atol=1e-12)


def assert_a_step_rounds_the_state_once(kind, backend):
    """Near a steady state every step rounds alike, and slow decay magnifies the sum."""
    rng, xp = np.random.default_rng(0), backend.xp
    hamiltonian, state = 1e-12 * random_hermitian(rng, 3), random_hermitian(rng, 3)
    entries = Entries([drift(Operator.of(hamiltonian), [])])
    (values,) = entries.coefficients(Points(Grid(()), np.zeros(1, int), CPU))
    action = kind(entries, backend)
    (table,) = action.tables(xp.asarray(values)[None])
    found = action.stepped(xp.asarray(state[None, None]), iter([table] * 12), [0], True)
    change = -1j * (hamiltonian @ state - state @ hamiltonian)
    off = (backend.to_host(found)[0, 0] - state - change).view(float)
    assert (abs(off) <= np.spacing(abs(state.view(float))) / 2 + 1e-22).all()


@pytest.mark.parametrize("kind", [DenseAction, SparseAction])
def test_a_step_rounds_the_state_once(kind):
    assert_a_step_rounds_the_state_once(kind, CPU)


def test_the_kernel_rounds_the_state_once(with_kernels):
    assert_a_step_rounds_the_state_once(FusedAction, with_kernels)


@pytest.mark.parametrize("is_hermitian", [False, True])
@pytest.mark.parametrize(
    ("kind", "size"), [(DenseAction, 5), (SparseAction, 5), (SparseAction, 70)]
)
def test_actions(kind, size, is_hermitian):
    assert_acts(kind, CPU, size, is_hermitian)


@pytest.mark.parametrize(("size", "is_hermitian"), [(3, True), (19, True), (19, False), (37, True)])
def test_the_kernel(with_kernels, size, is_hermitian):
    assert_acts(FusedAction, with_kernels, size, is_hermitian)


@pytest.mark.parametrize("seed", [1, 4, 6, 19])
def test_no_good_evolution_is_wrong(backend, seed):
    for outcome in open_evolution(seed, backend, largest=8):
        assert outcome.is_good, outcome.description
        assert outcome.true_error <= outcome.estimate, outcome.description


def test_it_agrees_with_the_map_through_kicks_and_times(backend):
    workflow = {
        "workflow": "evolve",
        "sweep": {"wait": [0, 0.5, 1.3]},
        "steps": [
            {"kick": "0.3*sx"},
            {"hamiltonian": "sz + exp(-t)*sx", "duration": "wait"},
            {"kick": "0.7*sy"},
            {"hamiltonian": "sx", "duration": 0.5},
            {"kick": "sz"},
        ],
        "collapse": ["0.4*sm", "0.2*sin(t)*sz"],
        "repeat": True,
        "initial": "diag([0.3, 0.7])",
        "periods": [0, 2, 3],
        "times": 4,
        "expect": {"turning": "cos(t)*sx"},
        "save": "state",
        "tolerance": 1e-9,
    }
    with mock.patch("gpuflow.dynamics.density.costs.RUNS", 10**6):
        formed = run(backend, workflow)
    with as_if_large():
        carried = run(backend, workflow)
    assert "powers of the one-period map" in formed.solvers
    assert "on ρ" in " ".join(carried.solvers)
    assert (carried.status == 1).all()
    for name in ("state", "turning"):
        np.testing.assert_allclose(carried[name], formed[name], atol=4e-9)


def test_a_cavity_in_the_laboratory_frame_takes_no_steps_for_its_levels(backend, monkeypatch):
    monkeypatch.setattr("gpuflow.dynamics.density.flow._MOST_STEPS", 40)  # H spans 500 radians
    result = run(
        backend,
        CHAIN,
        parameters={"omega": 1},
        operators={"a": "destroy(80)"},
        hamiltonian="dag(a)*a",
        collapse=["0.1*a"],
        initial="coherent(80, 4)",
        periods=2,
        expect={"field": "a"},
    )
    assert result.status == 1
    np.testing.assert_allclose(result.field, 4 * np.exp(-0.01 * np.pi * np.arange(3)), atol=1e-5)


def test_strong_damping_for_long_leaves_the_state_hermitian(monkeypatch):
    """A part that is not Hermitian must not get the jumps' gain without their losses."""
    collapse = "[3*site(sx, i, L) + site(sm, i, L) for i in range(L)]"
    monkeypatch.setattr("gpuflow.dynamics.density.lindbladian.action_for", lambda *_: SparseAction)
    with as_if_large():
        result = run("numpy", CHAIN, collapse=collapse, periods=[2], save="state")
    assert result.status == 1
    np.testing.assert_allclose(result.state[0], result.state[0].T.conj(), atol=1e-14)


def test_matrices_that_vary_and_invalid_points(backend):
    with as_if_large():
        result = run(
            backend,
            CHAIN,
            parameters={"T": 1},
            sweep={"x": [0.3, 0]},
            hamiltonian="cos(x*sx + sz) + sz/x",
            collapse=["exp(x*sx)/2"],
            initial=[1, 0],
            expect={},
            save="state",
        )
    assert result.status.values.tolist() == [1, 3]
    turn = expm(1j * (0.3 * SX + SZ))
    generator = superoperator((turn + turn.conj().T) / 2 + SZ / 0.3, [expm(0.3 * SX) / 2])
    np.testing.assert_allclose(result.state[0, 1].values.ravel(), expm(generator)[:, 0], atol=1e-6)


def test_a_point_with_too_many_steps_is_flagged(backend):
    result = run(backend, CHAIN, collapse="1e6*site(sx, 0, L)", parameters={"L": 7, "omega": 4})
    assert result.status == 2


def test_memory_grows_as_the_square_of_the_levels():
    def peak(levels):
        tracemalloc.start()
        changes = {"hamiltonian": "0.01*(a + dag(a))", "collapse": ["0.01*a"], "expect": {"n": "a"}}
        run(
            "numpy",
            CHAIN,
            operators={"a": f"destroy({levels})"},
            initial=f"ket({levels}, 0)",
            **changes,
        )
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(70)
    assert peak(316) < 10 * peak(100)


def test_what_cannot_fit_is_refused(monkeypatch):
    text = "workflow: evolve\nparameters: {T: 1}\nhamiltonian: number(N)\ncollapse: destroy(N)\n"
    text += "initial: ket(N, 0)\nperiods: 1\nexpect: {n: number(N)}\n"
    assert "over the limit of 8,192" in sweep(text.replace("N", "8193")).output
    monkeypatch.setattr("gpuflow.engine.preflight.host_memory_bytes", lambda: 2**32)
    assert "but a worker has 4.0 GiB" in sweep(text.replace("N", "8192")).output

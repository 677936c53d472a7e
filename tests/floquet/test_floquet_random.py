"""Seeded random systems against an independent integrator, on both sides of each kernel's limit."""

from functools import reduce

import numpy as np
import pytest
from reference import assert_solves, integrate, random_hermitian
from scipy.linalg import expm
from scipy.sparse import csr_array

import gpuflow
from gpuflow.backends.choice import open_backend
from gpuflow.dynamics.splitting.parts import FixedTerm
from gpuflow.dynamics.splitting.sites import site_parts
from gpuflow.dynamics.system import Segment
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.syntax import parse
from gpuflow.expr.real import ONE, ZERO

SIZES = [1, 2, 3, 4, 5, 8, 9, 20, 33, 64, 65]
EVERYTHING = ["modes", "propagator"]


@pytest.mark.parametrize("size", SIZES)
def test_real_and_even_in_time(solve, size):
    rng = np.random.default_rng(size)
    h0, v = (random_hermitian(rng, size, real=True) for _ in range(2))
    result = solve(
        operators={"H0": h0, "V": v},
        sweep={"omega": [0.9, 4], "A": [0, 3]},
        hamiltonian="2*H0 + A*cos(omega*t)*V",
        save=EVERYTHING,
    )
    for omega, amplitude in [(0.9, 3), (4, 0), (4, 3)]:
        period = 2 * np.pi / omega
        u = integrate(lambda t, w=omega, a=amplitude: 2 * h0 + a * np.cos(w * t) * v, 0, period)
        assert_solves(result.sel(omega=omega, A=amplitude), u, period)


@pytest.mark.parametrize("size", SIZES)
def test_complex_with_terms_that_do_not_commute(solve, size):
    rng = np.random.default_rng(100 + size)
    a, b, c, d = (random_hermitian(rng, size) for _ in range(4))
    result = solve(
        parameters={"T": 1.5},
        operators={"A": a, "B": b, "C": c, "D": d},
        sweep={"x": [0.4, 2]},
        hamiltonian="A + x*B + 2*cos(omega*t + x)*C + exp(sin(2*omega*t))*D",
        save=EVERYTHING,
    )
    w = 2 * np.pi / 1.5
    for x in (0.4, 2):

        def hamiltonian(t, x=x):
            return a + x * b + 2 * np.cos(w * t + x) * c + np.exp(np.sin(2 * w * t)) * d

        assert_solves(result.sel(x=x), integrate(hamiltonian, 0, 1.5), 1.5)


@pytest.mark.parametrize("size", [3, 12, 70])
def test_operators_that_depend_on_the_point(solve, size):
    rng = np.random.default_rng(200 + size)
    stack = np.array([random_hermitian(rng, size) for _ in range(2)])
    v = random_hermitian(rng, size)
    result = solve(
        parameters={"T": 1},
        operators={"stack": stack, "V": v, "R": "exp(1j*angle*V)"},
        sweep={"k": [0, 1], "angle": [0.3, 5]},
        hamiltonian="stack[k] + cos(omega*t)*R*stack[1 - k]*dag(R)",
        save=EVERYTHING,
    )
    for k, angle in [(0, 5), (1, 0.3)]:
        r = expm(1j * angle * v)
        drive = r @ stack[1 - k] @ r.conj().T
        u = integrate(lambda t, k=k, m=drive: stack[k] + np.cos(2 * np.pi * t) * m, 0, 1)
        assert_solves(result.sel(k=k, angle=angle), u, 1)


@pytest.mark.parametrize("sizes", [(2,) * 7, (3, 3, 3, 3), (5, 2, 7), (20, 2, 3)])
@pytest.mark.parametrize("real", [True, False])
def test_lattice_with_drives_on_its_sites(solve, sizes, real):
    rng, size = np.random.default_rng(sizes), int(np.prod(sizes))

    def on_sites():
        local = [np.triu(np.tril(random_hermitian(rng, n, real), 1), -1) for n in sizes]
        return reduce(lambda a, b: np.kron(a, np.eye(len(b))) + np.kron(np.eye(len(a)), b), local)

    h0, v = np.diag(rng.standard_normal(size)) + on_sites(), on_sites()
    result = solve(
        parameters={"omega": 5},
        operators={"H0": h0, "V": csr_array(v)},
        sweep={"A": [0.5, 2]},
        hamiltonian="H0 + A*cos(omega*t)*V",
        save=EVERYTHING,
    )
    u = integrate(lambda t: h0 + 2 * np.cos(5 * t) * v, 0, 2 * np.pi / 5)
    assert_solves(result.sel(A=2), u, 2 * np.pi / 5)


@pytest.mark.parametrize(
    ("extra", "factors"),
    [
        ("0", [2] * 7),
        ("site(sx, 0, 7)*site(sx, 1, 7)", [4] + [2] * 5),
        ("1e-9*ring(7, sx, sx)", None),
    ],
)
def test_only_an_exact_sum_over_sites_is_factored(extra, factors):
    text = f"chain(7, sz, sz) + cos(t)*(chain(7, sx) + {extra})"
    segment = Segment(interpret(parse(text), {}, None), ZERO, ONE)
    parts = site_parts([FixedTerm(term, term.matrix) for term in segment.terms])
    assert (parts and [len(factor) for factor in parts[1].basis]) == factors


def test_every_entry_has_its_own_drive(solve):
    size = 8  # more drives than the fused kernels take
    rates = np.random.default_rng(0).integers(1, 4, (size, size))

    def phase(i, j):
        return f"{np.sign(j - i)}*({rates[min(i, j), max(i, j)]}*t + {i * j + i + j})"

    rows = [[f"0.1*exp(1j*{phase(i, j)})" for j in range(size)] for i in range(size)]
    result = solve(parameters={"omega": 1}, hamiltonian=rows, save=EVERYTHING, tolerance=1e-6)
    i, j = np.indices((size, size))

    def hamiltonian(t):
        upper = np.triu(0.1 * np.exp(1j * (rates * t + i * j + i + j)), 1)
        return upper + upper.conj().T + 0.1 * np.eye(size)

    assert_solves(result, integrate(hamiltonian, 0, 2 * np.pi), 2 * np.pi, 1e-6)


@pytest.mark.parametrize("size", [2, 12])
@pytest.mark.parametrize("tolerance", [1e-2, 1e-5, 1e-11])
def test_error_follows_the_tolerance(solve, size, tolerance):
    rng = np.random.default_rng(300 + size)
    h0, v = (3 * random_hermitian(rng, size) for _ in range(2))
    result = solve(
        parameters={"omega": 1},
        operators={"H0": h0, "V": v},
        hamiltonian="H0 + sin(omega*t)*V",
        tolerance=tolerance,
    )
    u = integrate(lambda t: h0 + np.sin(t) * v, 0, 2 * np.pi)
    assert_solves(result, u, 2 * np.pi, tolerance)


@pytest.mark.parametrize("operators", [("sx", "sz"), ("jx(5)", "jz(5)^2/5")])
def test_estimates_hold_across_a_whole_sweep(solve, operators):
    """Among thousands of points, some coarse runs agree by chance."""
    count = 4000 if operators[0] == "sx" else 300
    keys = {
        "sweep": {"omega": [0.7, 3], "A": {"start": 0, "stop": 8, "num": count // 2}},
        "hamiltonian": "{}/2 + A*cos(omega*t)*{}/2".format(*operators),
        "save": "propagator",
    }
    coarse, fine = solve(**keys, tolerance=1e-5), solve(**keys, tolerance=1e-9)
    assert (coarse.status == 1).all()
    true_error = np.linalg.norm(coarse.propagator - fine.propagator, 2, axis=(-2, -1))
    assert (true_error <= coarse.error + fine.error).all()


def test_a_point_does_not_depend_on_its_neighbours(solve):
    keys = {"parameters": {"omega": 1}, "hamiltonian": "jz(5) + A*cos(t)*jx(5)", "save": "modes"}
    together = solve(sweep={"A": [0.1, 2, 30]}, **keys).sel(A=[2])
    alone = solve(sweep={"A": [2]}, **keys)
    np.testing.assert_allclose(together.quasienergy, alone.quasienergy, atol=1e-13, rtol=0)
    np.testing.assert_allclose(together.modes, alone.modes, atol=1e-10)


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [75, 80])
def test_the_paths_of_older_gpus(capability, monkeypatch):
    launcher = open_backend("cupy").launcher
    monkeypatch.setattr(launcher, "capability", min(capability, launcher.capability))
    rng = np.random.default_rng(capability)
    h0, v = (random_hermitian(rng, 20) for _ in range(2))
    workflow = {
        "workflow": "floquet",
        "parameters": {"omega": 1},
        "operators": {"H0": h0, "V": v},
        "hamiltonian": "H0 + cos(t)*V",
        "save": EVERYTHING,
    }
    result = gpuflow.sweep(workflow, backend="cupy", cluster="direct", quiet=True)
    assert_solves(result, integrate(lambda t: h0 + np.cos(t) * v, 0, 2 * np.pi), 2 * np.pi)

"""Conditions, special functions, waveforms and the built-ins for circuits."""

from functools import reduce
from itertools import pairwise

import numpy as np
import pytest
from reference import SX, SZ, assert_solves, integrate
from scipy import special
from scipy.interpolate import CubicSpline
from scipy.linalg import cosm, expm, sinm

import gpuflow
from gpuflow import WorkflowError
from gpuflow.errors import suggestion

K = np.arange(-3.0, 5)
SAMPLES = np.random.default_rng(0).standard_normal((7, 2)) @ [1, 1j]


@pytest.fixture
def matrices(backend):
    """An expression's value along the axis k, read from the map of x' = A x, which is 1 + A."""

    def at(text, size=1, **parameters):
        workflow = {
            "workflow": "floquet",
            "parameters": {"T": 1, **parameters},
            "sweep": {"k": K},
            "generator": f"kron(sp, ({text}) + 0*eye({size}))",
            "save": "propagator",
        }
        result = gpuflow.sweep(workflow, backend=backend, cluster="direct", quiet=True)
        return result.propagator.values[:, :size, size:].squeeze()

    return at


@pytest.mark.parametrize(
    "text",
    [
        "1/k if k != 0 else 7",
        "1 if k < 0 else 2 if k <= 2 else 3",
        "(-2 < k <= 1) + 2*(k >= 3) + 4*(k > 3) + 8*(k == -3)",
        "k > 0 and k % 2 or 5",
        "not k > 1 and not (k == 0)",
        "k // 2 + 7 // (k + 0.5) + 1 // 0.1",
        "sum(i*j for i in range(5) if i != k for j in range(i) if j % 2 == 0 if j < 3)",
        "sum([i for i in range(6) if i % 2])",
        "[4, 5, 6][k] if 0 <= k < 3 else -1",
        "sum(j for j in range(6 // k)) if k > 0 else 0",
        "1/0 if 2 < 1 else k if k < 100 else [1][5]",
        "k != 0 and 6/k > 2",
    ],
)
def test_conditions_are_pythons(matrices, text):
    np.testing.assert_allclose(matrices(text), [eval(text, {"k": int(k)}) for k in K], atol=1e-12)


@pytest.mark.parametrize("word", ["if", "else", "and", "or", "not", "for"])
def test_a_keyword_is_no_name(solve, word):
    with pytest.raises(WorkflowError, match=f"'{word}' is a word of expressions; rename it"):
        solve(parameters={word: 1, "omega": 1}, hamiltonian="sz")
    with pytest.raises(WorkflowError, match=f"but found '{word}'"):
        solve(parameters={"omega": 1}, hamiltonian=f"2*{word}*sz")


def test_a_choice_between_operators_and_drives(solve):
    result = solve(
        parameters={"omega": 2},
        sweep={"k": [0, 2]},
        hamiltonian="sz + (cos(omega*t)/k*sx if k else 0)",
        save="propagator",
    )
    for k, weight in ((0, 0), (2, 0.5)):
        assert_solves(
            result.sel(k=k),
            integrate(lambda t, w=weight: SZ + w * np.cos(2 * t) * SX, 0, np.pi),
            np.pi,
        )


def test_an_invalid_condition_flags_its_point(solve):
    result = solve(
        parameters={"T": 1}, sweep={"k": [0.5, 2]}, hamiltonian="sx if arcsin(k) > 0 else sz"
    )
    assert result.status.values.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "arcsin(k/4) + 2*arccos(k/5) + arctan(-k)",
            np.arcsin(K / 4) + 2 * np.arccos(K / 5) - np.arctan(K),
        ),
        (
            "arctan2(k, -1) + erf(-k/2) + floor(k/2)",
            np.arctan2(K, -1) - special.erf(K / 2) + np.floor(K / 2),
        ),
        ("besselj(k, 2.5) + besselj(0.5, k + 3)", special.jv(K, 2.5) + special.jv(0.5, K + 3)),
        ("ohmic(k, 0) + ohmic(0, k + 3)", np.maximum(K, 0) + K + 3),
        ("ohmic(k + 0.5, 2) + ohmic(-1e4, 1)", (K + 0.5) / (1 - np.exp(-(K + 0.5) / 2))),
        ("square(pi*k) + 2*square(pi*k + 3)", 3 * (-1.0) ** K),
        ("samples([i for i in range(100)], (k + 26)/100, 'hold')", K + 26),
        ("samples([k, 1, 2*k^2], 5/6)", K**2 + K / 2),
    ],
)
def test_functions(matrices, text, expected):
    np.testing.assert_allclose(matrices(text), expected, atol=1e-12)


def waveform(kind, values=SAMPLES):
    knots, closed = np.linspace(0, 1, len(values) + 1), np.append(values, values[0])
    if kind == "hold":
        return lambda x: values[int(x % 1 * len(values))]
    return (
        CubicSpline(knots, closed, bc_type="periodic")
        if kind == "cubic"
        else lambda x: np.interp(x % 1, knots, closed)
    )


def driven_by(w):
    return lambda t: SZ / 2 + np.array([[0, w(t)], [np.conj(w(t)), 0]])


def between(hamiltonian, edges):
    """Each piece is integrated from just inside its ends, where a drive may jump."""
    u = np.eye(2)
    for a, b in pairwise(edges):
        u = integrate(lambda t, a=a, b=b: hamiltonian(np.clip(t, a + 1e-13, b - 1e-13)), a, b) @ u
    return u


@pytest.mark.parametrize("kind", ["hold", "linear", "cubic"])
def test_samples_drive_a_system(solve, kind):
    parameters = {"T": 2, "values": SAMPLES, "w": f"samples(values, shift - t/T, '{kind}')"}
    result = solve(
        parameters=parameters,
        sweep={"shift": [0, 0.3]},
        hamiltonian="sz/2 + w*sp + conj(w)*sm",
        save="propagator",
    )
    for shift in (0, 0.3):
        edges = np.unique([0, 2, *(2 * (shift - np.arange(7) / 7) % 2)])
        u = between(driven_by(lambda t, s=shift: waveform(kind)(s - t / 2)), edges)
        assert_solves(result.sel(shift=shift), u, 2)


def test_an_axis_picks_a_waveform(solve):
    table = np.random.default_rng(1).standard_normal((3, 400))
    result = solve(
        parameters={"T": 1, "table": table},
        sweep={"k": [2, 0]},
        hamiltonian="sz/2 + samples(k*table[k], t, 'hold')*sx",
        save="propagator",
    )
    for k in (2, 0):
        assert_solves(
            result.sel(k=k),
            reduce(np.matmul, [expm(-1j * (SZ / 2 + k * x * SX) / 400) for x in table[k, ::-1]]),
            1,
        )


def test_jumps_at_uneven_times_are_found(solve):
    result = solve(
        parameters={"omega": 1}, hamiltonian="sz/2 + square(4*sin(t) + 1)*sx", save="propagator"
    )
    roots = np.arcsin([-1 / 4, (np.pi - 1) / 4])
    edges = np.sort([0, 2 * np.pi, *(roots % (2 * np.pi)), *(np.pi - roots)])
    assert_solves(
        result, between(driven_by(lambda t: np.sign(np.sin(4 * np.sin(t) + 1))), edges), 2 * np.pi
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"average": {"z": "sz"}},
        {"average": {"z": "sz"}, "collapse": ["0.3*sm"]},
        {"average": {"z": "sz"}, "collapse": ["300*sm"]},
    ],
)
def test_a_square_wave_is_its_steps(solve, keys):
    steps = [{"hamiltonian": f"sz/2 + {sign}*sx", "duration": 0.5} for sign in (1, -1, 1, -1)]
    wave = solve(parameters={"T": 2}, hamiltonian="sz/2 + square(2*omega*t)*sx", **keys)
    assert wave.status == 1
    np.testing.assert_allclose(wave.z, solve(steps=steps, **keys).z, atol=3e-8)


def test_a_jump_that_moves_at_one_point_is_not_interpolated_over(solve, eager_interpolation):
    keys = {
        "parameters": {"T": 1, "shift": "0.2 + 1e-4*exp(-((A - 0.37)/1e-4)^2)"},
        "sweep": {"A": {"start": 0, "stop": 1, "num": 201}},
        "hamiltonian": "sz + A*samples([1, -2, 0.5], t - shift, 'hold')*sx",
        "save": "propagator",
    }
    fast = solve(**keys)
    assert any("interpolated" in method for method in fast.attrs["solvers"])
    np.testing.assert_allclose(
        fast.propagator, solve(**keys, interpolate=False).propagator, atol=2e-8
    )


@pytest.mark.parametrize(
    ("text", "function", "edges"),
    [
        ("arcsin(sin(t))", lambda t: np.arcsin(np.sin(t)), [np.pi / 2, 1.5 * np.pi]),
        (
            "erf(300*sin(t - 1)) + arctan(500*cos(t))",
            lambda t: special.erf(300 * np.sin(t - 1)) + np.arctan(500 * np.cos(t)),
            [1, np.pi / 2, 1 + np.pi, 1.5 * np.pi],
        ),
        (
            "arccos(cos(t)/2) + arctan2(sin(t), 2)",
            lambda t: np.arccos(np.cos(t) / 2) + np.arctan2(np.sin(t), 2),
            [],
        ),
    ],
)
def test_new_functions_of_time(solve, text, function, edges):
    result = solve(parameters={"omega": 1}, hamiltonian=f"sz/2 + ({text})*sx", save="propagator")
    assert_solves(result, integrate(driven_by(function), 0, *edges, 2 * np.pi), 2 * np.pi)


def test_time_inside_a_matrix_function(solve):
    o = 0.8 * SX + 0.3 * SZ
    result = solve(
        parameters={"omega": 2},
        operators={"O": o},
        sweep={"a": [0.4]},
        hamiltonian="cos(O + a + sin(2*t)) + sin(a*O - cos(2*t))*0.5 + exp(O + cos(2*t))/4 + sz",
        save="propagator",
    )

    def hamiltonian(t):
        s, c = np.sin(2 * t) * np.eye(2), np.cos(2 * t) * np.eye(2)
        return cosm(o + 0.4 * np.eye(2) + s) + sinm(0.4 * o - c) / 2 + expm(o + c) / 4 + SZ

    assert_solves(result.isel(a=0), integrate(hamiltonian, 0, np.pi), np.pi)


@pytest.mark.parametrize("weight", ["k", "4"])
def test_lowest_and_in_eigenbasis(matrices, weight):
    rng = np.random.default_rng(2)
    h, v, o = rng.standard_normal((3, 5, 5, 2)) @ [1, 1j]
    h, v = h + h.conj().T, v + v.conj().T
    levels, vectors = np.linalg.eigh(h + 4 * v)
    pivots = vectors[abs(vectors).argmax(axis=0), np.arange(5)]
    kept = (vectors * abs(pivots) / pivots)[:, :3]
    found = matrices(
        f"lowest(H + {weight}*V, 3) + in_eigenbasis(k*O, H + {weight}*V, 3)", 3, H=h, V=v, O=o
    )[-1]
    np.testing.assert_allclose(
        found, np.diag(levels[:3]) + 4 * kept.conj().T @ o @ kept, atol=1e-10
    )


@pytest.mark.parametrize(("ej", "ec", "el"), [(4, 1, 1), (3.4, 0.48, 0.13), (0, 2, 0.5)])
def test_fluxonium_against_an_oscillator_basis(matrices, ej, ec, el):
    a, length = np.diag(np.sqrt(np.arange(1, 300)), 1), (8 * ec / el) ** 0.25
    phase, charge = length * (a + a.T) / 2**0.5, 1j * (a.T - a) / length / 2**0.5
    h = np.sqrt(8 * ec * el) * a.T @ a - ej * cosm(phase + 2 * np.pi * 0.4 * np.eye(300))
    levels, vectors = np.linalg.eigh(h)
    kept = vectors[:, :6] * np.cumprod([1, *np.sign((vectors.T @ phase @ vectors).diagonal(1)[:5])])
    for name, expected in (
        ("", np.diag(levels[:6] - levels[0])),
        ("_phase", kept.T @ phase @ kept),
        ("_charge", kept.T @ charge @ kept),
    ):
        for flux in ("k/10", "0.4"):
            np.testing.assert_allclose(
                matrices(f"fluxonium{name}({ej}, {ec}, {el}, {flux}, 6)", 6)[-1],
                expected,
                atol=1e-9,
            )


def test_reflection_of_three_levels(matrices):
    text = "reflection(2, 3)*kron(destroy(3), number(3))*reflection(2, 3) - kron(number(3), destroy(3))"
    assert not matrices(text, 9).any()


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ({"start": 1, "stop": 3, "num": 4}, [1, 1.5, 2, 2.5]),
        ({"start": 1, "stop": 1000, "num": 3, "scale": "log"}, [1, 10, 100]),
        ({"start": 1, "stop": 3, "num": 1}, [1]),
    ],
)
def test_an_axis_without_its_end(axis, expected):
    workflow = {"workflow": "eig", "sweep": {"k": axis | {"endpoint": False}}, "matrix": "k*sz"}
    np.testing.assert_allclose(gpuflow.sweep(workflow, cluster="direct").k, expected)


def test_qutips_list_of_terms(solve):
    qutip = pytest.importorskip("qutip")
    keys = {"parameters": {"omega": 2, "up": qutip.basis(2, 0)}, "save": "propagator"}
    result = solve(
        **keys, hamiltonian=[qutip.sigmaz(), [qutip.sigmax(), "up[0]*cos(omega*t)"], [SX, 0.5]]
    )
    assert_solves(result, integrate(lambda t: SZ + (0.5 + np.cos(2 * t)) * SX, 0, np.pi), np.pi)


def test_repeat(solve):
    keys = {"parameters": {"T": 2}, "hamiltonian": "sz/2 + t*sx", "save": "propagator"}
    with pytest.raises(gpuflow.WorkflowError, match="repeat: true"):
        solve(**keys)
    assert_solves(solve(**keys, repeat=True), integrate(lambda t: SZ / 2 + t * SX, 0, 2), 2)


@pytest.mark.parametrize(
    ("hamiltonian", "words"),
    [
        ("sx if t < 1 else sz", "cannot depend on the time t; .* square or samples"),
        ("floor(t)*sx", "floor cannot act on t"),
        ("besselj(0, t)*sx", "the argument x cannot depend on the time"),
        ("sx if sx else sz", "a condition must be a number"),
        ("sx if k", "'else' should follow"),
        ("(1j < k)*sx", "must be real"),
        ("[4, 5][k]*sx if k > 0 else sz", "from -2 to 1, but is 2 at k = 2"),
        ("samples([1, 2], t, 'cubik')*sx", "did you mean 'cubic'"),
        ("samples([], t)*sx", "a flat list of numbers"),
        ("samples([t, 1], t)*sx", "a sample cannot depend on the time"),
        ("cos(sx*cos(t))", "only in a number that is added"),
        ("lowest(sp, 1)", "must be Hermitian"),
        ("lowest(sx, 3)", "from 1 to 2"),
        ("lowest(t*sx, 1)", "without t"),
        ("in_eigenbasis(eye(3), sx, 1)", "the same size"),
        ("fluxonium(4, 0, 1, 0, 3)", "EC must be positive"),
        ("fluxonium(4, 1, 1e-9, 0, 3)", "basis states, over the limit"),
        ("asin(k)*sx", "did you mean 'arcsin'"),
        ([SZ, [SX, np.cos]], "hamiltonian.1.1: a Python function .*samples"),
        ([SZ, [SX, np.ones(5)]], "hamiltonian.1.1: a coefficient cannot be an array.*samples"),
    ],
)
def test_refusals(hamiltonian, words):
    workflow = {
        "workflow": "floquet",
        "parameters": {"T": 1},
        "sweep": {"k": [0, 1, 2]},
        "hamiltonian": hamiltonian,
    }
    with pytest.raises(gpuflow.WorkflowError, match=words):
        gpuflow.sweep(workflow, dry_run=True)


@pytest.mark.parametrize(
    ("word", "meant"),
    [
        ("inv", None),
        ("det", None),
        ("log10", "log"),
        ("sni", "sin"),
        ("Cos", "cos"),
        ("sqr", "sqrt"),
        ("trace", None),
    ],
)
def test_a_suggestion_is_offered_only_if_it_is_close(word, meant):
    found = suggestion(word, ["sin", "cos", "sqrt", "log", "destroy", "range", "min"])
    assert found == (f"; did you mean '{meant}'?" if meant else "")

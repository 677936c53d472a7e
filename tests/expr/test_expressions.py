"""The expression language, against NumPy."""

import numpy as np
import pytest
import zarr
from reference import SX, SY, SZ, site
from scipy import sparse
from scipy.linalg import cosm, eigh_tridiagonal, expm, sinm

from gpuflow.backends.choice import open_backend
from gpuflow.errors import WorkflowError
from gpuflow.expr import matrices, real
from gpuflow.expr.drives import Drives
from gpuflow.expr.grid import Axis, Grid
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.syntax import parse
from gpuflow.expr.language.values import as_operator
from gpuflow.expr.points import Points
from gpuflow.expr.scalar import Scalar
from gpuflow.inputs.files import Files

XS, KS = [-1.3, 0.4, 2.0], [0, 1, 2]
GRID = Grid((Axis.of("x", XS), Axis.of("k", KS)))
TABLE = np.arange(27.0).reshape(3, 3, 3) * (1 + 0.5j)
rng, kron, eye = np.random.default_rng, np.kron, np.eye
DESTROY = np.diag(np.sqrt([1, 2, 3]), 1)


def evaluate(text, backend="numpy", load=None, **names):
    """The value at every point of GRID."""
    scope = {axis.name: Scalar(real.along(axis)) for axis in GRID.axes} | {"table": TABLE}
    value = interpret(parse(text), scope | names, load)
    points = Points(GRID, np.arange(GRID.size), open_backend(backend))
    with np.errstate(all="ignore"):
        if isinstance(value, Scalar):
            return points.backend.to_host(points.value(value.re) + 1j * points.value(value.im))
        matrix = as_operator(value, "it").as_matrix("it")
        if not isinstance(matrix, matrices.Varying):
            return np.array([matrix.dense()] * GRID.size)
        return points.backend.to_host(points.value(matrix))


def transmon(ej, ec, ng, levels):
    n = np.arange(-150, 151)
    energies, states = eigh_tridiagonal(4 * ec * (n - ng) ** 2, np.full(300, -ej / 2))
    charge = states[:, :levels].T * n @ states[:, :levels]
    signs = np.cumprod([1, *np.sign(charge.diagonal(1))])
    return np.diag(energies[:levels] - energies[0]), charge * np.outer(signs, signs)


CASES = {
    "1 + 2*3 - 4/8": lambda x, k: 6.5,
    "-2^2 + 2**-1 + 2^3^2": lambda x, k: -4 + 0.5 + 512,
    "x - k - 1e-1 - -.5": lambda x, k: x - k + 0.4,
    "x/2/4*k": lambda x, k: x / 8 * k,
    "(k + 2) % 3": lambda x, k: (k + 2) % 3,
    "sqrt(-1) + pi*2j": lambda x, k: 1j + 2j * np.pi,
    "sqrt(x) + log(x) + x^0.3 + x^k + (-1)^k": lambda x, k: np.sqrt(x + 0j) + np.log(x + 0j) + (x + 0j) ** 0.3 + x**k + (-1) ** k,
    "(x + 1j)^(k - 0.5j) / (x - 2j)^3": lambda x, k: (x + 1j) ** (k - 0.5j) / (x - 2j) ** 3,
    "min(x, k, 1) + max([x, k])": lambda x, k: min(x, k, 1) + max(x, k),
    "x*x*x - x^3 + (x - k)*(k - x)": lambda x, k: -((x - k) ** 2),
    **{
        f"{name}(-x - 0.3j*k - 0.1j) + {name}(-x)": lambda x, k, name=name: getattr(np, name)([-x - 0.3j * k - 0.1j, -x + 0j]).sum()
        for name in ["sin", "cos", "tan", "exp", "log", "sqrt", "abs", "sinh", "cosh", "tanh", "real", "imag", "conj"]
    },
    "sum(i*j for i in range(3) for j in range(1, 8, 3))": lambda x, k: 36,
    "sum(x^i for i in range(k)) + prod(i + x for i in range(k, 3))": lambda x, k: sum(x**i for i in range(k)) + np.prod([i + x for i in range(k, 3)]),
    "sum(i for i in range(k, -2, -2)) + sum(y for y in [x, 2])": lambda x, k: sum(range(k, -2, -2)) + x + 2,
    "[1, x, 5][k] + [[1, 2], [3, x]][1, -1] + (2*[1, 2, 3] + 1)[k - 1]": lambda x, k: [1, x, 5][k] + x + [3, 5, 7][k - 1],
    "table[k, 1, 2 - k] + table[0][k][1]": lambda x, k: TABLE[k, 1, 2 - k] + TABLE[0, k, 1],
    "table[k] + table[1]": lambda x, k: TABLE[k] + TABLE[1],
    "diag(uniform(x, 3, 4, [k, 7]))": lambda x, k: np.diag(rng([k, 7]).uniform(x, 3, 4)),
    "diag(normal(1, 2, 3, k) + normal(x, 2, 3, 5))": lambda x, k: np.diag(rng(k).normal(1, 2, 3) + rng(5).normal(x, 2, 3)),
    "uniform_matrix(3, k)": lambda x, k: (lambda r: r.random((3, 3)) + 1j * r.random((3, 3)))(rng(k)),
    "sx*sy + sy@sz - 2 + x": lambda x, k: SX @ SY + SY @ SZ + (x - 2) * eye(2),
    "sp + 3*sm": lambda x, k: (SX + 1j * SY) / 2 + 3 * (SX - 1j * SY) / 2,
    "(sx + x*sz)^5 + (sy + 3)^-k": lambda x, k: np.linalg.matrix_power(SX + x * SZ, 5) + np.linalg.matrix_power(SY + 3 * eye(2), -k),
    "(sx*x + 3)^-2": lambda x, k: np.linalg.matrix_power(x * SX + 3 * eye(2), -2),
    "dag(1j*x*sp) + conj(sy) + real(x*sy + sx) + 2*imag(sy)": lambda x, k: -1j * x * (SX - 1j * SY) / 2 - SY + SX + 2 * SY.imag,
    "exp(3j*x*sy + sp) + sin(x*sx + sz) + cos(k*sy + x)": lambda x, k: expm(3j * x * SY + (SX + 1j * SY) / 2) + sinm(x * SX + SZ) + cosm(k * SY + x * eye(2)),
    "exp(sx) + sin(sz) + cos(sy)": lambda x, k: expm(SX) + sinm(SZ) + cosm(SY),
    "kron(sx, 2, exp(x*sy), [[1, k], [0, 1]])": lambda x, k: 2 * kron(kron(SX, expm(x * SY)), [[1, k], [0, 1]]),
    "eye(4) + eye(4, k) + 2*eye(4, -1) + ketbra(4, k, 3) + ketbra(4, k, 2 - k)": lambda x, k: eye(4) + eye(4, k=k) + 2 * eye(4, k=-1) + np.outer(eye(4)[k], eye(4)[3] + eye(4)[2 - k]),
    "destroy(4) + number(4)": lambda x, k: DESTROY + DESTROY.T @ DESTROY,
    "destroy(1) + number(1) + jx(0) + jz(0)": lambda x, k: np.zeros((1, 1)),
    "jx(1/2) + 2*jy(0.5) + 3*jz(0.5)": lambda x, k: (SX + 2 * SY + 3 * SZ) / 2,
    "jx(3)*jy(3) - jy(3)*jx(3)": lambda x, k: 1j * np.diag(np.arange(3, -4, -1)),
    "diag([i*x for i in range(3)])": lambda x, k: x * np.diag([0, 1, 2]),
    "site(x*sp, k, 3)": lambda x, k: site(x * (SX + 1j * SY) / 2, k, 3),
    "chain(3, sx, sz) + chain(3, sy)": lambda x, k: sum(site(SX, i, 3) @ site(SZ, i + 1, 3) for i in range(2)) + sum(site(SY, i, 3) for i in range(3)),
    "ring(4, sx, sy, sz)": lambda x, k: sum(site(SX, i, 4) @ site(SY, (i + 1) % 4, 4) @ site(SZ, (i + 2) % 4, 4) for i in range(4)),
    "reflection(3)*kron(sx, sy, sz)*reflection(3)": lambda x, k: kron(kron(SZ, SY), SX),
    "sum(cos(x + i)*site(sz, i % 2, 2) for i in range(20))^3": lambda x, k: np.linalg.matrix_power(sum(np.cos(x + i) * site(SZ, i % 2, 2) for i in range(20)), 3),
    "transmon(20, 0.2, 0.25, 20) + transmon_charge(20, 0.2, 0.25, 20)": lambda x, k: sum(transmon(20, 0.2, 0.25, 20)),
    "transmon(5 + 900*k, 0.25, x + 0.1, 6) + transmon_charge(5 + 900*k, 0.25, x + 0.1, 6)": lambda x, k: sum(transmon(5 + 900 * k, 0.25, x + 0.1, 6)),
    "transmon(10, 0.25, x, 3)[1, 1]": lambda x, k: transmon(10, 0.25, x, 3)[0][1, 1],
}  # fmt: skip


@pytest.mark.parametrize("text", CASES)
def test_value(backend, text):
    wanted = [CASES[text](x, k) for x in XS for k in KS]
    np.testing.assert_allclose(evaluate(text, backend), wanted, rtol=1e-11, atol=1e-10)


def test_a_transmon_without_offset_charge_keeps_parity():
    charge = evaluate("transmon_charge(24.2, 0.22, 0, 40)")[0]
    assert abs(charge.diagonal()).max() < 1e-12


def test_a_name_hides_a_built_in_and_a_loop_hides_a_name():
    assert evaluate("pi + sum(x for x in [1, 2])", pi=Scalar.of(3))[0] == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 +", "ends where"),
        ("2 x", "expected an operator"),
        ("(1", r"'\)' should follow"),
        ("1 − 2", "found '−'"),
        ("x.real", "found '.'"),
        ("lambda: 1", "found ':'"),
        ("__import__('os')", "unknown function"),
        ("1/0", "divides by zero"),
        ("9^9^9", "not a finite number"),
        ("sqrt(sx)", "sqrt needs a number"),
        ("cos(t*sx)", "only in a number"),
        ("1/sx", "divisor must be a number"),
        ("sx^0.5", "whole number"),
        ("sp^-1", "invertible"),
        ("sx + eye(3)", "2 x 2 and another 3 x 3"),
        ("eye(k + 1)", "cannot depend on an axis"),
        ("eye(20000)", "16,384"),
        ("kron(eye(200), eye(200))", "over the limit"),
        ("site(sz, k, 2)", "but is 2 at k = 2"),
        ("[1, 2][t]", "time"),
        ("uniform(0, 1, 2, x)", "seed must be a whole number"),
        ("uniform(0, 1, 2, 2^53)", "seed must be a whole number"),
        ("[1, 2]*sx", "diag"),
        ("[[1, 2], [3]]", "square"),
        ("jx(0.3)", "1/2"),
        ("transmon(1, 2)", r"takes \(ej, ec, ng, levels\)"),
        ("sum(i for i in range(1000) for j in range(1000000))", "100,000"),
        ("x(2)", "not a function"),
        ("cos", "needs arguments"),
        ("exp(i*t)", "1j"),
        ("(" * 200 + "1" + ")" * 200, "nested deeper"),
        ("-" * 5000 + "1", "nested deeper"),
        ("x" + "[0]" * 5000, "nested deeper"),
    ],
    ids=lambda text: text[:30],
)
def test_refusal(text, message):
    with pytest.raises(WorkflowError, match=message):
        evaluate(text)


def test_long_and_deep_expressions_within_the_limits():
    assert evaluate("+".join(["k"] * 5000))[1] == 5000
    assert np.isfinite(evaluate("cos(" * 95 + "x" + ")" * 95)).all()


@pytest.mark.parametrize("seed", range(40))
def test_bounds_hold_the_values_of_a_random_drive(seed):
    draw = rng(seed)

    def text(depth):
        if not depth:
            return draw.choice(["t", "(t - 0.5)", "(3*t + x)"])
        forms = "{}+{} {}-{} {}*{} {}/{} min({},{}) max({},{}) {}^2 {}^3 abs({})^0.7 {}^-2"
        forms += " sin({}) cos({}) tan({}) tanh({}) abs({}) real(sqrt({})) imag(log({}+0.1j))"
        return "(" + draw.choice(forms.split()).format(text(depth - 1), text(depth - 1)) + ")"

    function = interpret(parse(f"t + {text(3)}"), {"x": Scalar(real.along(GRID.axes[0]))}, None).re
    drives, left = Drives([function]), draw.uniform(0, 1, GRID.size)
    times = left + np.linspace(0, 1, 50)[:, None] * 10 ** draw.uniform(-3, 0, GRID.size)
    with np.errstate(all="ignore"):
        inputs = drives.inputs(Points(GRID, np.arange(GRID.size), open_backend("numpy")))
        (values,) = drives.values(inputs, times, np)
        low, high = drives.bounds(inputs, (times[0], times[-1]), np)[function]
    slack = 1e-9 * (1 + abs(values))
    assert not ((values < low - slack) | (values > high + slack)).any()


def test_load_reads_every_format(tmp_path):
    matrix = np.array([[1, 2], [0, 4]])
    np.save("plain.npy", np.asfortranarray(matrix.astype(">i2")))
    np.savez_compressed("several.npz", h=matrix, other=1)
    np.savez("one.npz", matrix)
    sparse.save_npz("sparse.npz", sparse.coo_matrix(matrix))
    zarr.create_array("array.zarr", data=matrix)
    zarr.open_group("group.zarr", mode="w", zarr_format=2).create_array("h", data=matrix)
    for arguments in (
        "'plain.npy'",
        "'several.npz', 'h'",
        "'one.npz'",
        '"sparse.npz"',
        "'array.zarr'",
        "'group.zarr', 'h'",
        f"'file://{tmp_path}/plain.npy'",
    ):
        found = evaluate(f"load({arguments})", load=Files(tmp_path).load)
        np.testing.assert_array_equal(found[0], matrix)


def test_load_refuses_what_it_cannot_use(tmp_path):
    np.save("objects.npy", np.array([{}, {}]))
    np.save("nan.npy", np.array([np.nan]))
    np.savez("several.npz", a=1, b=2)
    (tmp_path / "text.npy").write_text("1 2\n3 4\n")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "several.npz").read_bytes()[:90])
    (tmp_path / "folder").mkdir()
    with (tmp_path / "huge.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(file, header)
    for name, message in {
        "objects.npy": "must hold numbers",
        "nan.npy": "NaN",
        "several.npz": "holds a, b; name one",
        "text.npy": "text.npy cannot be read",
        "cut.npz": "cannot be read",
        "folder": "folder",
        "huge.npy": "over the limit",
        "nowhere.npy": "does not exist",
    }.items():
        with pytest.raises(WorkflowError, match=message):
            evaluate(f"load('{name}')", load=Files(tmp_path).load)


@pytest.mark.parametrize(
    ("text", "by_k"),
    [
        ("sum(1/(k - i) for i in range(k))", [0, 1, 1.5]),
        ("prod(1/(k - i) for i in range(k))", [1, 1, 0.5]),
        ("sum(log(k - i) for i in range(0, k, 2))", [0, 0, np.log(2)]),
        ("sum([1, 2, 4][i] for i in range(k, 3))", [7, 6, 4]),
        ("sum([1, 2, 4][i] for i in range(k, -1, -1))", [1, 3, 7]),
        ("sum(inv((k - i)*sz) for i in range(k))[0, 0]", [0, 1, 1.5]),
        ("[1/(k - 1), 5, 1/k][k]", [-1, 5, 0.5]),
        ("((k*sz)**(-k))[0, 0]", [1, 1, 0.25]),
    ],
)
def test_what_a_point_leaves_out_may_be_infinite(backend, text, by_k):
    np.testing.assert_allclose(evaluate(text, backend), by_k * len(XS))


def test_an_inverse_that_loses_half_the_digits_is_nan_or_refused(backend):
    found = evaluate("inv([[1, 1], [1, 1 + [0, 1e-10, 1e-5][k]]])[1, 1]", backend)
    np.testing.assert_allclose(found[:3], [np.nan, np.nan, 1e5], rtol=1.5e-8)
    assert evaluate("inv(diag([1, 1e-30]))[1, 1]")[0] == pytest.approx(1e30)
    with pytest.raises(WorkflowError, match="nearly singular"):
        evaluate("[[1, 1], [1, 1 + 1e-10]]**-1")

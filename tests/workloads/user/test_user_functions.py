"""What a user's function is given, what it may return, and what happens when it raises."""

import json
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import command, files_of

import gpuflow
from gpuflow import RunError, WorkflowError, workload

X = np.arange(-3, 9) / 2


@workload(outputs={"energy": ["level"], "gap": []})
def two_levels(H, xp):  # noqa: N803
    w = xp.linalg.eigvalsh(H)
    return {"energy": w, "gap": w[:, 1] - w[:, 0]}


def run(function, output=None, backend="numpy", reuse=None, **keys):
    workflow = {"workflow": function, "sweep": {"x": X}, **keys}
    return gpuflow.sweep(
        workflow, output=output, backend=backend, cluster="direct", reuse=reuse, quiet=True
    )


@pytest.mark.parametrize("output", [None, "out.zarr"])
def test_a_batched_function(any_backend, output):
    keys = {"sweep": {"x": X, "g": [1, 2]}, "operators": {"H": "x*sz + g*sy"}}
    result = run(two_levels, output, any_backend, **keys)
    assert (result.energy.dims, (result.status == 1).all()) == (("x", "g", "level"), True)
    np.testing.assert_allclose(result.gap, 2 * np.hypot(result.x, result.g), atol=1e-13)
    assert two_levels(np.diag([1.0, 4.0])[None], np)["gap"] == [3]


def test_a_function_written_for_numpy_runs_on_every_back_end(any_backend):
    @workload(outputs={"y": []})
    def scaled(x):
        return {"y": np.array(2.0) * np.asarray(x)}

    result = run(scaled, backend=any_backend)
    np.testing.assert_array_equal(result.y, 2 * X)
    assert any("on the host" in x for x in result.solvers) == (any_backend != "numpy")


KINDS = {
    "sweep": {"x": [0.5, 1.5], "n": {"start": 2, "stop": 4, "step": 1}},
    "parameters": {"size": 3, "one": 1.0, "twice": "2*n", "z": "x*1j", "v": [1, 2], "w": "[x, 2]"},
    "operators": {"fixed": "sx", "varying": "x*sy", "several": "[sx, x*sz]"},
}
EXPECTED = {
    "x": 1.5,
    "n": 4,
    "size": 3,
    "one": 1.0,
    "twice": 8,
    "z": 1.5j,
    "v": [1, 2],
    "w": [1.5, 2],
}
EXPECTED |= {"fixed": [[0, 1], [1, 0]], "varying": [[0, -1.5j], [1.5j, 0]]}
EXPECTED |= {"several": [[[0, 1], [1, 0]], [[1.5, 0], [0, -1.5]]]}


def test_a_batch_s_arguments_are_its_own_arrays(backend):
    last = {}

    @workload({"y": []}, version=1)
    def keep(xp, unused=7, **named):
        assert unused == 7
        for name, values in named.items():
            assert isinstance(values, xp.ndarray)
            assert (values.flags.c_contiguous, len(values)) == (True, len(named["x"]))
            last[name] = values[-1].tolist()
            values[...] = 0
        return {"y": named["x"]}

    run(keep, backend=backend, **KINDS)
    assert last == EXPECTED


def test_a_point_s_arguments_are_python_numbers_and_numpy_arrays(backend):
    last = {}
    run(
        workload({"y": []}, batched=False, version=1)(lambda **x: last.update(x) or {"y": 0}),
        backend=backend,
        **KINDS,
    )
    assert {k: np.asarray(x).tolist() for k, x in last.items()} == EXPECTED
    assert {k: type(x) for k, x in last.items()} == {
        k: np.ndarray if type(x) is list else type(x) for k, x in EXPECTED.items()
    }


@pytest.mark.parametrize("batched", [True, False])
def test_an_input_is_crossed_with_the_sweep(batched, backend, capsys):
    stack = np.random.default_rng(0).random((5, 2, 3, 4))
    field = xr.DataArray(
        stack, {"time": np.arange(5) / 2, "y": list("abc")}, ("time", "run", "y", "lon")
    )

    @workload({"mean": ["row"], "label": []}, batched=batched)
    def scaled(input, x, time, run):  # noqa: A002
        return {"mean": (input.mean(-1).T * x).T, "label": 10 * time + run}

    run(scaled, "old.zarr", backend, input=field[:3], sweep={"x": X[::2]})
    workflow = {"workflow": scaled, "input": field, "sweep": {"x": X}}
    result = gpuflow.sweep(workflow, reuse="old.zarr", cluster="direct", backend=backend)
    assert "36 points reused" in capsys.readouterr().out
    assert (result["mean"].dims, result.y.values.tolist()) == (
        ("time", "run", "x", "row"),
        list("abc"),
    )
    np.testing.assert_allclose(result["mean"], stack.mean(-1)[:, :, None] * X[:, None])
    np.testing.assert_allclose(result.label[..., 3], 10 * result.time + result.run)


@pytest.mark.parametrize("output", [None, "out.zarr"])
@pytest.mark.parametrize("batched", [True, False])
def test_types_and_statuses(batched, output):
    @workload({"count": [], "is_big": [], "small": [], "z": []}, batched=batched)
    def kinds(x):
        whole, small = np.int16(2 * x), np.float32(1) / np.float32(x)
        return {
            "count": whole,
            "is_big": x > 1,
            "small": small,
            "z": 1j * x,
            "status": 1 + (x == 4),
        }

    with pytest.warns(UserWarning, match="first at x = 0: the function gave NaN or Inf for small"):
        result = run(kinds, output)
    assert [result[k].dtype.name for k in kinds.outputs] == [
        "int16",
        "bool",
        "float32",
        "complex128",
    ]
    assert result.status.values.tolist() == [1, 1, 1, 3, *[1] * 7, 2]
    assert result["count"].values.tolist() == [-3, -2, -1, -1, *range(1, 9)]
    assert result.is_big.values.tolist() == (X > 1).tolist()


def test_a_function_may_use_its_own_array_again():
    buffer = np.zeros(1000)

    @workload({"y": []}, version=1)
    def reusing(x):
        buffer[: len(x)] = x
        if len(x) > 1:
            raise MemoryError
        return {"y": buffer[: len(x)]}

    np.testing.assert_array_equal(run(reusing, chunks={"x": 12}).y, X)


def test_batches_are_halved_when_memory_runs_out():
    sizes = []

    @workload({"y": []}, version=1)
    def hungry(x):
        sizes.append(len(x))
        if len(x) > 40:
            raise MemoryError
        return {"y": x}

    assert (run(hungry, sweep={"x": range(1000)}, chunks={"x": 1000}).status == 1).all()
    assert sum(size > 40 for size in sizes) <= 6


def test_the_trial_sees_the_memory_that_the_function_takes():
    sizes = []

    @workload({"y": []}, version=1)
    def large(x):
        sizes.append(len(x))
        return {"y": np.ones((len(x), 2**17))[:, 0] * x}

    run(large, sweep={"x": range(100)}, chunks={"x": 100})
    assert max(sizes) <= 24  # of a MiB each


def picky(batched, bad, seen, version=1):
    @workload({"y": [], "n": []}, batched=batched, version=version)
    def halve(x):
        if np.isin(x, bad).any():
            raise ZeroDivisionError(f"not at {np.ravel(x)[0]}")
        seen.extend(np.ravel(x).tolist())
        return {"y": x / 2, "n": np.int32(2 * x)}

    return halve


@pytest.mark.parametrize("bad", [[0.5, 3], [-1.5, 3]], ids=["later", "first"])
@pytest.mark.parametrize("batched", [True, False])
def test_an_exception_costs_only_its_point(batched, bad):
    with pytest.raises(RunError) as raised:
        run(picky(batched, bad, []), "out.zarr", chunks={"x": 5})
    text = str(raised.value)
    assert text.startswith(
        f"2 of 12 points were not computed\nhalve failed at x = {bad[0]}, and at 1 more:"
    )
    assert (text.count("Traceback"), text.count("File "), "raise ZeroDivisionError" in text) == (
        1,
        1,
        True,
    )
    assert text.endswith(f"ZeroDivisionError: not at {float(bad[0])}")
    stored = xr.open_zarr("out.zarr")
    assert X[stored.status == 0].tolist() == bad
    np.testing.assert_array_equal(stored.y, np.where(np.isin(X, bad), np.nan, X / 2))
    assert json.loads(command("status", "out.zarr", "--json").output)["missing"] == 2
    for options in ({"reuse": "out.zarr"}, {"output": "out.zarr"}):
        result = run(picky(batched, [], seen := []), **options)
        assert set(seen) == {X[0], *bad}  # the trial's point, and the missing ones
        assert (result.status == 1).all()
        np.testing.assert_array_equal(result.n, 2 * X)


def test_a_result_in_memory_comes_with_the_error():
    with pytest.raises(RunError) as raised:
        run(picky(True, [1], []))
    assert raised.value.result.y.sum() == (X.sum() - 1) / 2


def test_a_function_that_always_raises_is_refused():
    with pytest.raises(
        WorkflowError, match=r"(?s)at x = -1.5, and at each of 7 more.*ZeroDivisionError"
    ):
        run(picky(False, X, []), "out.zarr")
    assert not Path("out.zarr").exists()


def test_raising_on_a_missing_value_flags_the_point():
    stack = np.ones((3, 2, 2))
    stack[1, 0, 0] = np.nan
    function = workload({"s": ["k"]})(lambda input: {"s": np.linalg.svdvals(input)})  # noqa: A006
    with pytest.warns(UserWarning, match="an argument holds NaN or Inf"):
        assert run(function, input=stack, sweep={}).status.values.tolist() == [1, 3, 1]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (
            lambda x: {"y": np.int8(0) if x < 1 else x},
            "'y' is float64 here, but was int8 in the trial",
        ),
        (
            lambda x: {"y": 0 if x < 1.5 else 2**60 + 1},
            "'y' is int64 here, but was float64 in the trial",
        ),
        (lambda x: {"y": (1 - x) ** 0.5}, "'y' is complex128 here, but was float64 in the trial"),
        (lambda x: {"y": x if x < 1.5 else [x]}, "'y' must be a single number"),
        (lambda x: {"y": x} if x < 1.5 else exit(3), "SystemExit: 3"),
    ],
)
def test_a_later_point_s_result_is_never_cut_to_fit(function, cause):
    with pytest.raises(RunError, match=f"(?s)failed at x = 1.5.*{cause}"):
        run(workload({"y": []}, batched=False)(function))


@pytest.mark.parametrize(
    ("function", "keys", "cause"),
    [
        (
            lambda x: {"y": x},
            {},
            r"'y' must have shape \(batch, k\), but has shape \(1,\) for a batch of 1",
        ),
        (lambda x: {"y": x[None]}, {}, r"but has shape \(1, 2\) for a batch of 2"),
        (lambda x: {"z": x}, {}, "it returned z, but no 'y'; its outputs are y"),
        (lambda x: {"y": x[:, None], "z": x}, {}, "'z', which would be lost"),
        (lambda x: None, {}, "must return a mapping with y, but returned None"),
        (lambda x: {"y": [["a"]]}, {}, "'y' must be numbers"),
        (lambda x: {"y": x[:, None], "status": 0 * x}, {}, "'status' must be 1 for good"),
        (
            lambda feild: {},
            {"parameters": {"field": 1}},
            "the argument 'feild' .* did you mean 'field'",
        ),
        (lambda other: {}, {}, "names no axis, parameter, operator or input; it may be x or xp"),
        (lambda x, /: {}, {}, "cannot be positional-only"),
        (
            lambda f: {},
            {"parameters": {"f": "cos(t)"}},
            "parameters.f: .* cannot depend on the time t",
        ),
        (lambda f: {}, {"parameters": {"f": "[x, [1, 2]]"}}, "must all have the same shape"),
        (lambda y: {}, {"sweep": {"y": [1, 2]}}, "'y' is a result; rename it"),
        (lambda x: {}, {"parameters": {"xp": 1}}, "'xp' is a function's own argument"),
        (lambda x: {}, {"input": np.eye(2)}, "has no argument called input"),
        (lambda x: {}, {"hamiltonian": "sx"}, "hamiltonian: unknown key"),
    ],
)
def test_refusals(function, keys, cause):
    with pytest.raises(WorkflowError, match=cause):
        run(workload({"y": ["k"]})(function), "out.zarr", **keys)
    assert files_of(".") == {}


def test_one_dimension_has_one_length():
    function = workload({"a": ["k"], "b": ["k"]}, batched=False)(lambda: {"a": [1], "b": [1, 2]})
    with pytest.raises(WorkflowError, match="'k' has length 1 in 'a', but 2 in 'b'"):
        run(function)


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        (lambda x: x, "must give each result's dimensions"),
        ({}, "must give each result's dimensions"),
        ({"y": "level"}, "must be a list of names"),
        ({"a/b": []}, "letters, digits and _"),
        ({"y": ["k", "k"]}, "must have different names"),
        ({"y": ["z"], "z": []}, "both a dimension and a result"),
    ],
)
def test_wrong_outputs(outputs, cause):
    with pytest.raises(WorkflowError, match=cause):
        workload(outputs)


def test_a_bare_function_is_pointed_to_the_decorator():
    with pytest.raises(WorkflowError, match="needs the decorator"):
        run(lambda x: x)


@pytest.mark.parametrize(
    ("dims", "shape", "axes", "labels"),
    [
        ([], (), {"x": X}, ("x", "product")),
        ([], (), {"x": X, "g": [1, 2]}, ("x", "g")),
        (["k"], (3,), {"x": X}, ("x", "product")),
        (["level"], (3,), {"x": X}, ("x", "product")),
        (["period"], (50,), {"x": X}, ("period", "x")),
        (["k"], (50,), {"x": [1]}, ("k", "product")),
        (["k"], (3,), {"x": X, "g": [1, 2]}, ("x", "g")),
        (["i", "j"], (3, 4), {"x": [1]}, ("j", "i")),
    ],
)
@pytest.mark.parametrize("dtype", [float, bool, complex])
def test_the_plot_follows_the_shape_and_not_the_names(dims, shape, axes, labels, dtype):
    function = workload({"product": dims}, batched=False)(
        lambda x: {"product": np.full(shape, x).astype(dtype)}
    )
    run(function, "out.zarr", sweep=axes)
    drawn = gpuflow.plot("out.zarr").axes[0]
    assert (drawn.get_xlabel(), drawn.get_ylabel().removeprefix("modulus of ")) == labels


@pytest.mark.parametrize(
    ("function", "batched"),
    [
        (lambda x: {"y": 0 if x < 1 else x}, False),
        (lambda x: {"y": np.array(0 if x < 1 else x)}, False),
        (lambda x: {"y": np.array([0 if v < 1 else v for v in x])}, True),
    ],
)
def test_a_whole_number_may_become_a_fraction(function, batched):
    result = run(workload({"y": []}, batched=batched)(function))
    np.testing.assert_array_equal(result.y, np.where(X < 1, 0, X))


@pytest.mark.parametrize("batched", [True, False])
def test_several_inputs_broadcast_and_may_hold_vectors(batched, backend):
    generator = np.random.default_rng(0)
    a = xr.DataArray(generator.random((4, 1, 3, 3)), dims=("time", "run", "i", "j"))
    b = xr.DataArray(generator.random((3, 2)), {"run": ["p", "q"]}, ("j", "run"))

    @workload({"y": ["row"]}, batched=batched)
    def product(a, b, x):
        return {"y": ((a @ b[..., None])[..., 0].T * x).T}

    result = run(product, backend=backend, inputs={"a": a, "b": {"path": b, "dims": ["j"]}})
    assert (result.y.dims, list(result.run.values)) == (("time", "run", "x", "row"), ["p", "q"])
    np.testing.assert_allclose(result.y, np.einsum("tij,jr,x->trxi", a[:, 0], b, X))


@pytest.mark.parametrize("batched", [True, False])
def test_an_axis_of_text_is_stored_and_reused(batched, capsys):
    @workload({"y": []}, batched=batched)
    def length(name, x, unit):
        return {"y": np.strings.str_len(np.strings.add(name, unit)) * x}

    keys = {"parameters": {"unit": "'Hz'"}}
    run(length, "old.zarr", sweep={"name": ["rk4", "a/b.npy"], "x": [2]}, **keys)
    names = ["'pi'", "a/b.npy", "two words", "rk4"]
    workflow = {"workflow": length, "sweep": {"name": names, "x": [2]}, **keys}
    result = gpuflow.sweep(workflow, output="new.zarr", reuse="old.zarr", cluster="direct")
    assert "2 points reused" in capsys.readouterr().out
    assert result.name.values.tolist() == ["pi", *names[1:]]
    assert result.y.values.ravel().tolist() == [8, 18, 22, 10]
    assert gpuflow.plot("new.zarr").axes
    with pytest.raises(WorkflowError, match=r"sweep\.name differs"):
        run(length, "old.zarr", sweep={"name": ["rk2", "a/b.npy"], "x": [2]}, **keys)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"sweep": {"x": ["pi/2", "pj"]}}, "'pj'"),
        ({"sweep": {"x": ["a", "b"]}, "parameters": {"p": "2*x"}}, "the axis 'x' holds text"),
        ({"inputs": {"x": np.eye(2)}}, "'x' is in sweep too"),
        ({"inputs": {"a": np.ones((2, 2, 2)), "b": np.ones((3, 2, 2))}}, "do not broadcast"),
    ],
)
def test_text_and_inputs_that_are_refused(keys, cause):
    with pytest.raises(WorkflowError, match=cause):
        run(workload({"y": []})(lambda **named: {}), **keys)


def test_a_returned_data_array_is_stored_by_its_names():
    table = xr.DataArray([[1.0, 2], [3, 4]], dims=("j", "i"))
    result = run(workload({"y": ["i", "j"]}, batched=False)(lambda: {"y": table}))
    np.testing.assert_array_equal(result.y[0], table.T)
    with pytest.raises(WorkflowError, match="'y' has the dimensions"):
        run(workload({"y": ["i", "k"]}, batched=False)(lambda: {"y": table}))

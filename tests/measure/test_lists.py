"""A list of operators gives what its entries give one by one."""

import numpy as np
import pytest
from scipy.special import factorial

import gpuflow
from gpuflow import WorkflowError

H = "chain(2, sz, sz) + 0.3*site(sz, 0, 2) + g*chain(2, sx)"
DRIVEN = {"parameters": {"omega": 3}, "hamiltonian": f"{H} + cos(omega*t)*chain(2, sx)"}
LOSSES = ["0.3*site(sm, 0, 2)", "0.3*site(sm, 1, 2)"]
EVOLVE = {"workflow": "evolve", **DRIVEN, "initial": "ket(4, 0)", "periods": 2, "times": 2}
WORKFLOWS = {
    "tracked": {"workflow": "floquet", **DRIVEN, "track": "g"},
    "open": {"workflow": "floquet", **DRIVEN, "collapse": LOSSES},
    "generator": {"workflow": "floquet", "parameters": {"omega": 3}, "generator": f"-1j*({H})"},
    "evolve": EVOLVE,
    "eig": {"workflow": "eig", "matrix": H, "structure": "hermitian", "lowest": 3},
}


def run(workflow, backend="numpy", **keys):
    workflow = {"sweep": {"g": [0.4, 0.5]}, **workflow, **keys}
    return gpuflow.sweep(workflow, backend=backend, cluster="direct", quiet=True)


@pytest.mark.parametrize(
    ("name", "key"),
    [*((x, "expect") for x in WORKFLOWS), ("tracked", "average"), ("open", "average")],
)
def test_a_list_has_a_last_dimension(backend, name, key):
    named = {
        "z": "[site(sz, i, 2) for i in range(2)]",
        "mixed": ["site(sz, 1, 2)", "site(sp, 0, 2)"],
    }
    named |= {"second": "site(sz, 1, 2)", "up": "site(sp, 0, 2)"}
    result = run(WORKFLOWS[name], backend, **{key: named})
    assert (result.status == 1).all()
    assert (result.z.dims, result.z.dtype) == ((*result.second.dims, "z_index"), float)
    np.testing.assert_allclose(result.z[..., 1], result.second, atol=1e-12)
    np.testing.assert_allclose(result.mixed, np.stack([result.second, result.up], -1), atol=1e-12)
    assert gpuflow.plot(result, variable="z").axes


@pytest.mark.parametrize(
    "collapse",
    ["[0.3*site(sm, i, 2) for i in range(2)]", ["[]", f"[{LOSSES[0]}]", LOSSES[1]], [LOSSES]],
)
def test_collapse_as_a_list(collapse):
    found, expected = (run(EVOLVE, collapse=x, save="state").state for x in (collapse, LOSSES))
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"expect": {"z": "[]"}}, "the list is empty"),
        ({"expect": {"z": "[eye(4), sz]"}}, "its entry 1 is 2 x 2, but the system is 4 x 4"),
        ({"expect": {"z": "[1, 2]"}}, "must be an operator"),
        ({"expect": {"z": "[eye(4)]", "z_index": "eye(4)"}}, "a dimension of the results"),
        ({"save": "state", "collapse": "[sm]"}, "its entry 0 is 2 x 2"),
    ],
)
def test_wrong_lists_are_refused(keys, cause):
    with pytest.raises(WorkflowError, match=cause):
        run(EVOLVE, **keys)


@pytest.mark.parametrize("alpha", ["g", "g*(0.6 + 0.8j)", "-1.5", "0"])
def test_coherent_states(backend, alpha):
    g, k = np.array([-1.5, 0, 2]), np.arange(6)
    workflow = {"workflow": "evolve", "parameters": {"T": 1}, "hamiltonian": "g*number(6)"}
    keys = {"initial": f"coherent(6, {alpha})", "periods": 0, "save": "state"}
    found = run(workflow, backend, sweep={"g": g}, **keys).state[:, 0]
    expected = (eval(alpha, {"g": g}) + 0 * g)[:, None] ** k / np.sqrt(factorial(k))
    np.testing.assert_allclose(
        found, expected / np.linalg.norm(expected, axis=1)[:, None], atol=1e-14
    )


@pytest.mark.parametrize("alpha", ["20", "20*g"])
def test_a_coherent_state_beyond_the_range_of_factorials(alpha):
    workflow = {"workflow": "evolve", "parameters": {"T": 1}, "hamiltonian": "g*number(600)"}
    keys = {"initial": f"coherent(600, {alpha})", "periods": 0, "expect": {"n": "number(600)"}}
    assert run(workflow, sweep={"g": [1]}, **keys).n.item() == pytest.approx(400, rel=1e-12)

"""A warm solver answers any list of points, with no task and no store."""

import numpy as np
import pytest

import gpuflow
from gpuflow.backends.choice import open_backend
from gpuflow.inputs.document import Document
from gpuflow.workloads import registry

QUBIT = {
    "parameters": {"omega": 3},
    "hamiltonian": "b*sz + A*cos(omega*t)*sx",
    "expect": {"z": "sz"},
}
EVOLVED = {"workflow": "evolve", "initial": [1, 0], "periods": 3, "times": "2*2"}
WORKFLOWS = {
    "modes": {"workflow": "floquet", **QUBIT, "average": {"x": "sx"}},
    "steady state": {"workflow": "floquet", **QUBIT, "collapse": ["sm"]},
    "closed": EVOLVED | QUBIT,
    "open": EVOLVED | QUBIT | {"collapse": ["sm"]},
    "matrix": {
        "workflow": "eig",
        "matrix": "b*sz + A*sx",
        "structure": "hermitian",
        "expect": {"z": "sz"},
    },
}
RANGES = {name: {"start": 0.1, "stop": 1, "num": 300} for name in "bA"}


def built(keys):
    document = Document.read({**keys, "sweep": RANGES})
    return registry.build(registry.settings_of(document), document)


@pytest.mark.parametrize("name", WORKFLOWS)
def test_points_off_the_grid_are_as_in_a_sweep_of_their_own(name, backend):
    workload, b, a = built(WORKFLOWS[name]), [0.7071, 0.123, 0.7071], [0.31, 0.999, 0.5]
    with np.errstate(all="ignore"):
        found = workload.solver(open_backend(backend)).compute(workload.listed(b=b, A=a))
    swept = gpuflow.sweep(
        WORKFLOWS[name] | {"sweep": {"b": b[:2], "A": a}},
        cluster="direct",
        backend="numpy",
        quiet=True,
    )
    assert (found.status.tolist(), found.interpolated) == ([1, 1, 1], 0)
    np.testing.assert_allclose(found.results["z"], swept.z.values[[0, 1, 0], [0, 1, 2]], atol=4e-6)


@pytest.mark.parametrize(
    ("values", "cause"),
    [({"b": 2, "A": 0.5}, "b takes numbers within"), ({"b": 0.5}, "each of the axes")],
)
def test_a_point_that_the_expressions_were_not_prepared_for_is_refused(values, cause):
    with pytest.raises(ValueError, match=cause):
        built(WORKFLOWS["matrix"]).listed(**values)


def test_times_reads_alike_in_floquet_and_evolve(solve):
    modes = solve(**QUBIT, sweep={"b": [1], "A": [1]}, save="micromotion", times="2*2")
    states = solve(**WORKFLOWS["closed"], sweep={"b": [1], "A": [1]})
    assert modes.time.identical(states.time)

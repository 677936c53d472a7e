"""The fused kernel for open systems gives what Magnus steps give on the CPU."""

import numpy as np
import pytest

from gpuflow.backends.cpu.backend import CPU
from gpuflow.engine.workload import Batch
from gpuflow.inputs.document import Document
from gpuflow.workloads import registry

QUBIT = {"parameters": {"omega": 3}, "collapse": ["0.5*sm", "0.2*g*sz"]}
SYSTEMS = {
    "qubit": QUBIT | {"hamiltonian": "sx/2 + g*cos(3*t)*sz"},
    "averages with drives of their own": QUBIT
    | {
        "hamiltonian": "sz/2 + g*abs(sin(1.5*t))*sx + sin(3*t)*sy",
        "average": {"up": "sp*sm", "lock_in": "sp*exp(3j*t) + g*sz"},
    },
    "a drive that is 0/0 at the start": QUBIT
    | {"hamiltonian": "sz/2 + g*sin(3*t)/sin(1.5*t)*cos(1.5*t)*sx"},
    "steps, and a last tile that is not full": {
        "steps": [
            {"hamiltonian": "jz(1) + g*t*jx(1)", "duration": 1},
            {"kick": "jy(1)"},
            {"hamiltonian": "jz(1)^2", "duration": 0.5},
        ],
        "collapse": ["0.6*destroy(3)"],
        "average": {"z": "jz(1)"},
    },
    "more rows than a warp": {
        "parameters": {"omega": 20},
        "hamiltonian": "number(6) + g*cos(20*t)*(destroy(6) + dag(destroy(6)))",
        "collapse": ["destroy(6)"],
        "tolerance": 1e-6,
    },
    "one point is stiff": QUBIT
    | {"hamiltonian": "sz/2 + cos(3*t)*sx", "collapse": ["sqrt(10^(8*g - 3))*sm"]},
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_it_agrees_with_magnus_steps(name, with_kernels):
    document = Document.read({"workflow": "floquet", "sweep": {"g": [0.3, 1.1]}, **SYSTEMS[name]})
    workload = registry.build(registry.settings_of(document), document)
    fused, batch = workload.solver(with_kernels), Batch(np.arange(2), {})
    with np.errstate(all="ignore"):
        found, expected = fused.compute(batch).arrays, workload.solver(CPU).compute(batch).arrays
    assert any("Runge-Kutta" in method for method in fused.methods)
    assert (found["status"] == 1).all()
    bound = 2 * (found["error"] + expected["error"])  # no averaged operator is larger than 2
    for output in ("steady_state", *SYSTEMS[name].get("average", ())):
        assert (abs(found[output] - expected[output]).reshape(2, -1).max(axis=1) <= bound).all()

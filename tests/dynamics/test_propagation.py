"""Carrying columns through a segment, and the memory that segments hold."""

import tracemalloc

import numpy as np
import pytest
from matrices import normal
from reference import integrate

import gpuflow
from gpuflow.backends.choice import open_backend
from gpuflow.dynamics.splitting.segment import SegmentPropagator
from gpuflow.dynamics.system import Segment
from gpuflow.expr import real
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.syntax import parse
from gpuflow.expr.points import Points
from gpuflow.inputs.document import Document
from gpuflow.workloads import registry

TOLERANCE = 1e-9


@pytest.mark.parametrize(
    "text",
    [
        "2 + jz(5)^2/5",
        "jz(5) + jy(5)",
        "chain(7, sx) + 0.3*site(sy, 2, 7)",
        "sz + 3*cos(pi*t)*sx",
        "1 + jx(5) + cos(pi*t)*jz(5)",
        "jz(5) + 4*exp(-50*(t - 1)^2)*jy(5)",
        "chain(7, sx)/3 + sin(t)*chain(7, sy)/3",
    ],
)
def test_a_segment_follows_on_from_an_earlier_propagator(backend, text):
    backend, operator = open_backend(backend), interpret(parse(text), {}, None)

    def hamiltonian(t):
        return sum(real.at_time(c, real.constant(t)).constant * m for c, m in terms)

    terms = [(c, matrix.dense()) for c, matrix in operator.terms.items()]
    u = integrate(hamiltonian, 0, 2)
    segment = Segment(operator, real.ZERO, real.constant(2))
    propagator = SegmentPropagator(None, segment, TOLERANCE, backend, set())
    points, basis = (
        Points(Grid(()), np.zeros(1, int), backend),
        np.linalg.qr(normal(u.shape, "complex128"))[0],
    )
    for columns in (None, basis):
        found = propagator.after(
            None if columns is None else backend.xp.asarray(columns[None]), points
        )
        expected = u if columns is None else u @ columns
        assert float(found.error[0]) <= TOLERANCE
        assert np.linalg.norm(backend.to_host(found.matrix)[0] - expected, 2) <= TOLERANCE


def test_twenty_diagonal_kicks_stay_within_the_plan():
    workflow = {
        "workflow": "floquet",
        "steps": [{"kick": f"site(sz, {k % 10}, 10)/{k + 1}"} for k in range(20)],
    }
    document = Document.read(workflow)
    planned = registry.build(registry.settings_of(document), document).cost.working_bytes
    gpuflow.sweep({"workflow": "eig", "matrix": "sx"}, cluster="direct", quiet=True)  # imports
    tracemalloc.start()
    result = gpuflow.sweep(workflow, backend="numpy", cluster="direct", quiet=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result.status == 1
    assert peak <= planned

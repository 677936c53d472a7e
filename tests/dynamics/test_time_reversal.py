"""Half a period is enough where the form of a drive shows that it is even or odd."""

import numpy as np
import pytest

from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.survey import Surveyor
from gpuflow.dynamics.system import Segment
from gpuflow.expr import real
from gpuflow.expr.grid import Grid
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.syntax import parse
from gpuflow.expr.points import Points


@pytest.mark.parametrize(
    ("text", "start", "is_mirrored"),
    [
        ("sqrt(2 + cos(t))*sx", 0, True),
        ("abs(sin(t))*sx + tanh(sin(t)^3)*sy", 0, True),
        ("exp(cos(t))*sx + sin(t)/(2 + cos(2*t))*sy", 0, True),
        ("exp(cos(t))*sx", np.pi, True),
        ("exp(cos(t))*sx", 1, False),
        ("exp(cos(1.3*t))*sx", 0, False),
        ("exp(cos(t))*sy", 0, False),
        ("tanh(sin(t))*sx", 0, False),
        ("exp(sin(t))*sx", 0, False),
        ("exp(cos(t) + sin(t))*sx", 0, False),
        ("exp(-t^2)*sx", 0, False),
        ("t*sin(t)*sx", 0, False),
    ],
)
def test_which_drives_are_mirrored(text, start, is_mirrored):
    hamiltonian = interpret(parse(f"sz + {text}"), {}, None)
    segment = Segment(hamiltonian, real.constant(start), real.constant(2 * np.pi))
    survey = Surveyor(segment, 1e-8).survey(Points(Grid(()), [0], CPU))
    assert survey.mirrored[0] == is_mirrored
    assert survey.slices.width.sum() == pytest.approx(np.pi * (2 - is_mirrored))


@pytest.mark.parametrize(
    "keys",
    [
        {"average": {"x": "jx(1)"}},
        {"average": {"y": "jy(1)*sin(t)"}, "save": ["micromotion", "propagator"], "times": 3},
    ],
)
def test_the_results_are_those_of_the_whole_period(solve, keys):
    drive = "A*(abs(cos(t + phase) - 0.3)*jx(1) + tanh(2*sin(t + phase))*jy(1))"
    half, whole = (
        solve(
            parameters={"omega": 1, "phase": phase},
            sweep={"A": [0.4, 1.7]},
            hamiltonian="0.4*jz(1) + 0.1*jz(1)^2 + " + drive,
            **keys,
        )
        for phase in (0, 1e-30)  # any phase hides the symmetry
    )
    assert (half.status == 1).all()
    for name in half.keys() - {"error"}:
        np.testing.assert_allclose(half[name], whole[name], atol=1e-6, err_msg=name)

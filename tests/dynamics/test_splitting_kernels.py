"""The fused splitting kernels take the steps that the array operations take."""

import numpy as np
import pytest
from matrices import normal

from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.slices import Slices
from gpuflow.dynamics.splitting.array_stepper import ArrayStepper
from gpuflow.dynamics.splitting.fused_stepper import FusedStepper, Structure
from gpuflow.dynamics.splitting.splitter import Splitter
from gpuflow.dynamics.system import Segment
from gpuflow.expr import real
from gpuflow.expr.grid import Axis, Grid
from gpuflow.expr.language.interpreter import interpret
from gpuflow.expr.language.syntax import parse
from gpuflow.expr.points import Points
from gpuflow.expr.scalar import Scalar

AXIS = Axis.of("g", [0.3, 1.1])
# The kernel, the compute capability, the number of columns, and H.
CASES = [
    ("thread", 90, 2, "sz + g*cos(t)*sx"),
    ("thread", 75, 3, "jz(3/2)^2 + g*tanh(t - 1)*jx(3/2) + max(sin(3*t), g/2)*jy(3/2)"),
    ("thread", 90, 1, "g*abs(cos(t))*sx"),
    ("warp", 90, 11, "jz(5)^2/5 + g*cos(t)*jx(5)"),
    ("warp", 80, 8, "cos(2*t)*jz(2) + g*sin(t)*jx(2) + exp(-t)*jy(2)"),
    ("warp", 90, 3, "transmon(9 + g, 0.3, 0, 6)/9 + cos(t)*transmon_charge(9 + g, 0.3, 0, 6)"),
    ("warp", 90, 17, "jz(16)/4 + g*cos(t)*jx(16)/4"),
    ("block", 90, 9, "chain(7, sz, sz) + g*cos(t)*chain(7, sx)"),
    ("block", 75, 2, "chain(4, jz(1), jz(1)) + g*cos(t)*chain(4, jx(1)) + sin(t)*chain(4, jy(1))"),
    ("block", 90, 1, "g*chain(7, sx) + sin(t)*chain(7, sy)"),
]


def assert_steps_alike(stepper_for, backend, text, width):
    segment = Segment(
        interpret(parse(text), {"g": Scalar(real.along(AXIS))}, None), real.ZERO, real.ONE
    )
    size, steps = segment.hamiltonian.size, np.array([1, 2, 1])
    slices = Slices(np.array([0, 1, 1]), np.array([0, 0.1, 0.7]), np.array([0.3, 0.6, 0.2]))
    # One split serves both, since each eigensolver gives its bases other phases.
    points = Points(Grid((AXIS,)), np.arange(2), CPU)
    split, inputs = Splitter(segment, CPU).split(points), segment.drives.inputs(points)
    send = backend.xp.asarray
    sent = split._replace(
        rows=[row._replace(levels=send(row.levels)) for row in split.rows],
        links=split.links if split.is_factored else list(map(send, split.links)),
    )
    stepper = stepper_for(sent, segment.drives, send(inputs))
    for shape in ((size, width), (3, size, width)):
        columns = normal(shape, "complex128")
        expected = ArrayStepper(split, segment.drives, inputs, CPU).advance(slices, steps, columns)
        found = stepper.advance(Slices(*map(send, slices)), send(steps), send(columns))
        # Each of up to 80 changes of basis rounds a sum of `size` terms.
        within = 80 * size * np.finfo(float).eps * abs(columns).max()
        np.testing.assert_allclose(backend.to_host(found), expected, rtol=0, atol=within)


@pytest.mark.parametrize(("name", "capability", "width", "text"), CASES)
def test_fused_kernel(with_kernels, monkeypatch, name, capability, width, text):
    launcher = with_kernels.launcher
    monkeypatch.setattr(launcher, "capability", min(capability, launcher.capability))

    def fused(split, drives, inputs):
        structure = Structure.of(split, drives)
        if not structure.has_kernel(launcher.capability):
            pytest.skip("this GPU has no FP64 tensor cores")
        assert structure.kernel(width, launcher.capability).path.stem == f"splitting_{name}"
        return FusedStepper(structure, split, inputs, with_kernels, launcher)

    assert_steps_alike(fused, with_kernels, text, width)


def test_the_phase_kernel_of_the_array_stepper(with_kernels):
    text = "jz(2) + g*cos(t)*jx(2)"
    assert_steps_alike(lambda *given: ArrayStepper(*given, with_kernels), with_kernels, text, 3)


@pytest.mark.parametrize("text", [text for *_, text in CASES[:6]])
def test_few_slices_cut_into_pieces_take_the_steps_of_many(text):
    segment = Segment(
        interpret(parse(text), {"g": Scalar(real.along(AXIS))}, None), real.ZERO, real.ONE
    )
    points, size = Points(Grid((AXIS,)), np.arange(2), CPU), segment.hamiltonian.size
    split, inputs = Splitter(segment, CPU).split(points), segment.drives.inputs(points)
    stepper, steps = ArrayStepper(split, segment.drives, inputs, CPU, 2), np.array([3, 101, 37])
    # These steps are so long that any other grid of them would give another matrix.
    slices = Slices(np.array([0, 1, 1]), np.array([0, 0.1, 70]), np.array([3.0, 69.9, 20]))
    columns = normal((3, size, size), "complex128")
    expected = ArrayStepper(split, segment.drives, inputs, CPU).advance(slices, steps, columns)
    within = 101 * 40 * size * np.finfo(float).eps * abs(columns).max()
    np.testing.assert_allclose(stepper.advance(slices, steps, columns), expected, atol=within)

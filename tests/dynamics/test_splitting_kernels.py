"""The fused splitting kernels take the steps that the array operations take."""

import numpy as np
import pytest
from matrices import normal

from gpuflow.backends.cpu.backend import CPU
from gpuflow.dynamics.slices import Slices
from gpuflow.dynamics.splitting.array_stepper import ArrayStepper
from gpuflow.dynamics.splitting.fused_stepper import FusedStepper, Structure
from gpuflow.dynamics.splitting.schemes import SIXTH_ORDER, TENTH_ORDER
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
    ("warp", 90, 2, "jz(33)/9 + g*cos(t)*jx(33)/9"),
    ("block", 90, 1, "g*chain(7, sx) + sin(t)*chain(7, sy)"),
]


def assert_steps_alike(stepper_for, backend, text, width, scheme=SIXTH_ORDER):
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
        link_rows=None if split.link_rows is None else send(split.link_rows),
    )
    stepper = stepper_for(scheme, sent, segment.drives, send(inputs))
    by_arrays = ArrayStepper(scheme, split, segment.drives, inputs, CPU)
    for shape in ((size, width), (3, size, width)):
        columns = normal(shape, "complex128")
        expected = by_arrays.advance(slices, steps, columns)
        found = stepper.advance(Slices(*map(send, slices)), send(steps), send(columns))
        # Two steps have up to 8 changes of basis a stage, and each rounds a sum of `size` terms.
        within = 8 * scheme.stages * size * np.finfo(float).eps * abs(columns).max()
        np.testing.assert_allclose(backend.to_host(found), expected, rtol=0, atol=within)


@pytest.mark.parametrize(
    ("scheme", "name", "capability", "width", "text"),
    [*((SIXTH_ORDER, *x) for x in CASES), *((TENTH_ORDER, *CASES[k]) for k in (3, 4, 7))],
)
def test_fused_kernel(with_kernels, monkeypatch, scheme, name, capability, width, text):
    launcher = with_kernels.launcher
    monkeypatch.setattr(launcher, "capability", min(capability, launcher.capability))

    def fused(scheme, split, drives, inputs):
        structure = Structure.of(scheme, split, drives)
        if not structure.has_kernel(launcher.capability):
            pytest.skip("this GPU has no FP64 tensor cores")
        assert structure.kernel(width, launcher.capability).path.stem == f"splitting_{name}"
        return FusedStepper(structure, split, inputs, with_kernels, launcher)

    assert_steps_alike(fused, with_kernels, text, width, scheme)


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
    given, steps = (SIXTH_ORDER, split, segment.drives, inputs, CPU), np.array([3, 101, 37])
    # These steps are so long that any other grid of them would give another matrix.
    slices = Slices(np.array([0, 1, 1]), np.array([0, 0.1, 70]), np.array([3.0, 69.9, 20]))
    columns = normal((3, size, size), "complex128")
    expected = ArrayStepper(*given).advance(slices, steps, columns)
    within = 101 * 40 * size * np.finfo(float).eps * abs(columns).max()
    np.testing.assert_allclose(
        ArrayStepper(*given, 2).advance(slices, steps, columns), expected, atol=within
    )


@pytest.mark.parametrize("scheme", [SIXTH_ORDER, TENTH_ORDER])
def test_the_error_falls_with_the_order_of_the_scheme(scheme):
    text = "jz(1)^2 + 2*cos(t)*jx(1) + sin(2*t)*jy(1)"
    segment, points = (
        Segment(interpret(parse(text), {}, None), real.ZERO, real.ONE),
        Points(Grid(()), [0], CPU),
    )
    split, inputs = Splitter(segment, CPU).split(points), segment.drives.inputs(points)
    slices = Slices(np.zeros(3, int), np.zeros(3), np.full(3, 4.0))
    stepper = ArrayStepper(scheme, split, segment.drives, inputs, CPU)
    coarse, fine, exact = stepper.advance(slices, np.array([6, 12, 200]), np.eye(3, dtype=complex))
    order = np.log2(np.linalg.norm(coarse - exact) / np.linalg.norm(fine - exact))
    assert order > scheme.order - 0.5
    assert 0 < min(scheme.nodes) <= max(scheme.nodes) < 1

"""Which sweeps are interpolated at the true costs, and with how many nodes."""

import numpy as np
import pytest
from campaign import eager_interpolation
from scipy.special import jv
from test_interpolation import counts

import gpuflow
from gpuflow.backends.cpu.backend import CPU
from gpuflow.backends.tuning import OF_A_GPU
from gpuflow.dynamics.interpolation import chebyshev, node_counts
from gpuflow.dynamics.interpolation.costs import NodeStepper
from gpuflow.dynamics.interpolation.tables import Nodes
from gpuflow.expr import real
from gpuflow.inputs.document import Document
from gpuflow.workloads import registry


def built(**keys):
    document = Document.read({"workflow": "floquet", **keys})
    return registry.build(registry.settings_of(document), document)


def on_the_cpu(**keys):
    return gpuflow.sweep(
        {"workflow": "floquet", **keys}, backend="numpy", cluster="direct", quiet=True
    )


def axis(start, stop, num):
    return {"start": start, "stop": stop, "num": num}


def test_a_wide_spectrum_counts_in_the_cost_and_an_offset_does_not():
    narrow, wide, raised = (
        built(parameters={"omega": 1}, hamiltonian=f"{static} + 0.1*cos(t)*jx(4)").cost.core_seconds
        for static in ("0.1*jz(4)", "100*jz(4)", "0.1*jz(4) + 1e4*eye(9)")
    )
    assert wide > 20 * narrow
    assert raised == pytest.approx(narrow)


def test_at_the_costs_of_a_gpu_a_wide_spectrum_is_interpolated(monkeypatch):
    monkeypatch.setattr(NodeStepper, "tuning", OF_A_GPU._replace(launch_seconds=2))
    result = on_the_cpu(
        parameters={"omega": 1},
        sweep={"bias": axis(0, 0.2, 150), "A": axis(0, 0.2, 150)},
        hamiltonian="(60 + bias)*jz(1) + A*cos(t)*jx(1)",
    )
    assert counts(result)[1] == result.status.size


@pytest.mark.parametrize("scale", ["linear", "log"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_frequency_is_interpolated_in_the_period(sign, scale):
    """In the frequency itself, phases of up to 60 radians would take over 150 nodes."""
    with eager_interpolation():
        result = on_the_cpu(
            parameters={"omega": f"{sign}*2*pi*f"},
            sweep={"f": axis(sign * 0.1, sign * 2, 400) | {"scale": scale}},
            hamiltonian="6*sz + cos(omega*t)*sz",
            save="propagator",
        )
    assert (abs(result.propagator[:, 0, 0] - np.exp(-6j / abs(result.f))) <= result.error).all()
    stepped, interpolated = counts(result)
    assert interpolated == 400
    assert stepped < 150


def weakly_damped(rate):
    return on_the_cpu(
        sweep={"omega": axis(0.99, 1.01, 60), "g": axis(1e-4, 1e-2, 60)},
        hamiltonian="sz/2 + g*(cos(omega*t)*sx + sin(omega*t)*sy)/2",
        collapse=[f"sqrt({rate})*sm"],
        expect={"up": "sp*sm"},
    )


@pytest.mark.parametrize(("rate", "is_interpolated"), [(2e-5, True), (1e-6, False)])
def test_weak_damping_is_interpolated_until_rounding_forbids_it(rate, is_interpolated):
    result = weakly_damped(rate)
    exact = result.g**2 / (4 * (1 - result.omega) ** 2 + rate**2 + 2 * result.g**2)
    assert (result.status == 1).all()
    assert (abs(result.up - exact) <= result.error).all()
    stepped, interpolated = counts(result)
    assert interpolated == is_interpolated * 3600
    assert stepped < (400 if is_interpolated else 3800)


@pytest.mark.parametrize("rate", [3, 12, 20, 45])
def test_no_node_of_a_line_is_computed_twice_and_the_count_is_enough(rate):
    grid, seen = (
        built(
            parameters={"omega": 1}, sweep={"x": axis(-1, 1, 500)}, hamiltonian="x*sz"
        ).names.grid,
        [],
    )

    def wave(points):
        x = points.value(real.along(grid.axes[0]))
        seen.extend(x)
        return [(np.stack([np.cos(rate * x), np.sin(rate * x)], axis=1), 1e-10)]

    found = node_counts.nodes_needed(wave, Nodes(grid, (range(500),), {0: 17}), {0: 257}, CPU)
    # The Chebyshev coefficients of exp(i rate x) have the sizes 2 |J_k(rate)|.
    fewest = np.flatnonzero(2 * abs(jv(np.arange(200), rate)) > 1e-10).max() + 1 + chebyshev.TAIL
    assert fewest - 1 <= found[0] <= fewest + 3
    assert len(set(seen)) == len(seen) < 2 * fewest


def test_coefficients_that_fall_slowly_foretell_nothing():
    assert chebyshev.nodes_needed(2e3 / np.arange(1, 34) ** 2) is None

"""Odd input gets a message and the right exit status, never a traceback."""

import resource
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import QUBIT, command, start, sweep, write

from gpuflow.backends.cuda import devices
from gpuflow.engine import preflight, run
from gpuflow.engine.store import creation
from gpuflow.report.plot import draw

ODD_PATHS = ["~nouser/x", "loop/x", "\ud800x", "x" * 300]


@pytest.mark.parametrize("path", ODD_PATHS, ids=ascii)
def test_a_path_that_no_file_can_have_is_bad_input(path):
    Path("loop").symlink_to("loop")
    assert sweep(QUBIT).exit_code == 0
    results = [
        command("sweep", f"{path}.yaml"),
        command("status", path),
        command("plot", path),
        command("plot", "case.zarr", "-o", f"{path}.png"),
        sweep(QUBIT, "-o", path),
        sweep(QUBIT, "--reuse", path),
        sweep(QUBIT, "--cluster", "cpu", "--report", f"{path}.html"),
        sweep(f"workflow: svd\ninput: {ascii(path).replace(chr(39), chr(34))}\n"),
    ]
    assert [result.exit_code for result in results] == [2] * len(results)


@pytest.mark.parametrize(
    ("hamiltonian", "status"),
    [
        ("jz(1e308)", 2),
        ("jx(-1e308)", 2),
        ("1e200*A*1e200*sx", 2),
        ("1e308*A*(10*sx)", 2),
        ("1e308*(sz + sz)", 2),
        ("sz + exp(400*A)*cos(t)*sx", 3),
        ("sz + A*1e300*cos(t)*sx", 3),
        ("sz + A*cos(1e308*A*t)*sx", 2),
        ("sz + A*exp(700*cos(t))*sx", 3),
        ("4e307*A*sz + cos(t)*sx", 3),
    ],
)
@pytest.mark.parametrize("extra", ["", "save: [average_energy, micromotion]", "collapse: [sm]"])
def test_numbers_that_overflow(hamiltonian, status, extra):
    text = f"workflow: floquet\nparameters: {{omega: 1}}\nsweep: {{A: [0, 1, 2]}}\n{extra}\n"
    assert sweep(f"{text}hamiltonian: {hamiltonian}\n").exit_code == status


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        ("sum(sum(i*j*sx for i in range(1000)) for j in range(1000))", "loops run more often"),
        ("sum(j*sx for i in range(99999) for j in range(i))", "loops run more often"),
        ("sum(x**i*sx for i in range(30000))", "over the limit of 20,000"),
        (
            "sum(cos(x*i + j)*sx for i in range(300) for j in range(300))",
            "over the limit of 20,000",
        ),
    ],
)
def test_a_loop_that_is_too_long_is_refused_before_most_of_it_has_run(monkeypatch, matrix, cause):
    from gpuflow.expr.operators import Operator

    calls, scaled = [], Operator.scaled
    monkeypatch.setattr(Operator, "scaled", lambda *args: calls.append(1) or scaled(*args))
    assert cause in sweep(f"workflow: svd\nsweep: {{x: [0.1, 0.2]}}\nmatrix: {matrix}\n").output
    assert len(calls) < 4000


def test_a_workflow_too_large_to_set_up_here_is_bad_input():
    write("workflow: svd\nmatrix: uniform_matrix(16384, 0)\n")

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))

    with start("sweep", "case.yaml", "--dry-run", "--backend=numpy", preexec_fn=cap) as process:
        said = process.stdout.read()
    assert (process.returncode, "not enough memory" in said) == (2, True), said


def test_a_point_that_needs_more_memory_than_a_worker_has_draws_a_warning(monkeypatch):
    text = "workflow: floquet\nparameters: {T: 1}\nhamiltonian: chain(11, sz)\n"
    assert "Warning" not in sweep(text, "--dry-run").output
    monkeypatch.setattr(preflight, "host_memory_bytes", lambda: 10**8)
    assert "more memory than a worker has" in sweep(text, "--dry-run", "--quiet").output


@pytest.mark.parametrize("stage", ["open_executor", "prepare", "run"])
def test_the_hint_keeps_overwrite_until_the_store_is_replaced(monkeypatch, stage):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    owner = {
        "open_executor": run,
        "prepare": creation,
        "run": "gpuflow.engine.tasks.runner.Runner",
    }[stage]
    target = (f"{owner}.begin",) if stage == "run" else (owner, stage)
    monkeypatch.setattr(*target, interrupt)
    monkeypatch.setattr(sys, "argv", ["gpuflow", "sweep", "case.yaml", "--overwrite"])
    result = sweep(QUBIT, "--overwrite")
    assert (result.exit_code, "--overwrite" in result.output) == (130, stage != "run")


@pytest.mark.parametrize("name", ["$\\frac{$", "a\x1b[31m"], ids=ascii)
@pytest.mark.parametrize("workflow", ["svd", "eig"])
def test_a_name_in_a_plot_stays_text(name, workflow):
    data = xr.Dataset({"a": ((name, "y", "x"), np.ones((3, 2, 2)))})
    data.to_zarr("in.zarr", consolidated=False)
    assert sweep(f"workflow: {workflow}\ninput: in.zarr\n").exit_code == 0
    for options in ([], ["--select", f"{name}=1"], ["--variable", "status"]):
        assert command("plot", "case.zarr", "-o", "out.svg", *options).exit_code == 0
        assert "\x1b" not in Path("out.svg").read_text()


@pytest.mark.parametrize("name", ["product", "blocks", "multiplier", "gap_ratio", "steady_state"])
def test_an_observable_named_like_another_result_is_drawn_as_any_other(name):
    def labels(observable):
        sweep(QUBIT + f"expect: {{{observable}: sz}}\n", "--overwrite")
        figure = draw(str(Path("case.zarr").resolve()), None, {"A": 1})
        return figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()

    assert labels(name) == labels("z") == ("bias", "quasienergy")


@pytest.mark.parametrize(
    ("driver", "capabilities", "extra"),
    [(13, [90], "cuda13"), (13, [75], "cuda13"), (13, [90, 70], "cuda12"), (12, [90], "cuda12")],
)
def test_the_extra_suits_the_oldest_card(monkeypatch, driver, capabilities, extra):
    gpus = tuple(devices.Gpu("a card", 2**30, capability) for capability in capabilities)
    monkeypatch.setattr(devices, "find_driver", lambda: devices.Driver((driver, 0), gpus))
    assert devices.cuda_extra() == extra

"""The commands other than the run itself, and the Python interface."""

import json
import pickle
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import xarray as xr
from click.shell_completion import ShellComplete
from commands import QUBIT, command, sweep, write
from reference import SX, SZ, assert_solves, integrate
from scipy import sparse

import gpuflow
from gpuflow.backends.choice import missing_for
from gpuflow.backends.cpu.backend import CPU
from gpuflow.cli.main import main
from gpuflow.cli.new import bundled_workflows
from gpuflow.engine.workload import Batch
from gpuflow.inputs.document import Document
from gpuflow.inputs.settings import Settings
from gpuflow.inputs.yaml_reader import read_yaml
from gpuflow.workloads import registry

ROOT = Path(__file__).parents[2]


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from gpuflow.cli.main import main; main(['sweep', '-h'], standalone_mode=False);"
        "print(sorted({'numpy', 'pydantic', 'dask', 'rich', 'cupy'} & sys.modules.keys()))"
    )
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "--overwrite" in said
    assert said.endswith("[]\n")


def test_a_workflow_is_checked_without_importing_zarr_or_dask():
    code = (
        "import sys, gpuflow.launch as x; x.launch(sys.argv[1], x.Options(dry_run=True, quiet=True));"
        "assert not {'zarr', 'distributed', 'xarray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, write(QUBIT)], check=True)


def test_new_lists_copies_and_never_overwrites():
    assert "\nfloquet  " in command("new").output
    assert command("new", "floquet").exit_code == 0
    assert Path("floquet.yaml").read_text() == (ROOT / "workflows/floquet.yaml").read_text()
    write("mine", "floquet.yaml")
    assert command("new", "floquet").exit_code == 2
    assert Path("floquet.yaml").read_text() == "mine"
    assert "did you mean 'floquet'" in command("new", "../floquet").output


def test_the_schema_accepts_good_files_and_rejects_bad_ones():
    import jsonschema

    schema = json.loads(command("schema").output)
    jsonschema.Draft202012Validator.check_schema(schema)
    for path in [
        *bundled_workflows().values(),
        *ROOT.glob("gpuflow/bench/dynamics/systems/*.yaml"),
    ]:
        jsonschema.validate(read_yaml(path.read_text())[0], schema)
    for wrong in ("tolerence: 1", "save: mode", "cluster: {workers: 0}", "sweep: {A: {start: 0}}"):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(read_yaml(f"workflow: floquet\n{wrong}")[0], schema)


def test_doctor_tries_each_back_end():
    lines = {line[:16].strip(): line[17:] for line in command("doctor").output.splitlines()}
    assert lines["back end numpy"] == "works"
    for name in ("cupy", "pycuda", "magma"):
        reason = missing_for(name)
        assert lines[f"back end {name}"] == (f"not available: {reason}" if reason else "works")


def test_doctor_finds_that_an_available_back_end_works(any_backend):
    assert f"{'back end ' + any_backend:<16} works" in command("doctor").output


@pytest.mark.parametrize("name", ["case", "case.zarr", "case.yml"])
def test_a_near_miss_of_the_file_name_gets_a_hint(name):
    sweep(QUBIT)
    result = command("sweep", name)
    assert (result.exit_code, "did you mean 'case.yaml'" in result.output) == (2, True)


def test_a_dry_run_prints_the_plan_and_writes_nothing():
    result = sweep(QUBIT, "--dry-run")
    assert result.exit_code == 0
    assert "35 (bias 7 x A 5)" in result.output
    assert "9 chunks" in result.output
    assert not Path("case.zarr").exists()


def test_a_quiet_run_says_only_what_is_flagged():
    assert sweep(QUBIT, "--quiet").output == ""
    result = sweep(QUBIT, "--quiet", "--overwrite", "--set", "tolerance=1e-20")
    assert result.exit_code == 3
    assert result.stderr.startswith("Flagged    35 points did not reach the tolerance")
    assert result.stdout == ""


def test_progress_has_a_rate_and_the_time_left_once_the_start_is_over(monkeypatch):
    monkeypatch.setattr("gpuflow.report.progress._SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr("gpuflow.engine.pace._LEAST_TIMED_SECONDS", 0)
    first, *_, last = (x for x in sweep(QUBIT).output.splitlines() if x.startswith("Progress"))
    assert first.endswith(" of 35 points")
    assert "points/s" in last
    assert last.endswith(" left")


def test_a_result_in_memory_is_the_stored_one():
    options = {"cluster": "direct", "quiet": True, "set": {"save": "modes"}}
    in_memory = gpuflow.sweep(read_yaml(QUBIT)[0], **options)
    assert not list(Path().iterdir())
    stored = gpuflow.sweep(write(QUBIT), output=Path("out.zarr"), **options)
    xr.testing.assert_equal(in_memory, stored)
    assert in_memory.attrs["workflow"] == stored.attrs["workflow"]


def test_a_result_too_large_for_memory_is_refused():
    with pytest.raises(gpuflow.WorkflowError, match="give an output"):
        gpuflow.sweep(read_yaml(QUBIT)[0], set={"sweep.A.num": 10**7}, cluster="direct")


@pytest.mark.parametrize("kind", ["numpy", "sparse", "qutip"])
def test_operators_from_python(kind):
    convert = {"numpy": np.asarray, "sparse": sparse.csc_matrix}.get(kind)
    convert = convert or pytest.importorskip("qutip").Qobj
    workflow = {
        "workflow": "floquet",
        "parameters": {"omega": np.float32(2), "phase": 1 + 0j},
        "operators": {"H0": convert(SZ), "V": convert(SX)},
        "sweep": {"A": (np.int64(3),), "k": range(2)},
        "hamiltonian": "H0 + A*phase*cos(omega*t)*V",
    }
    result = gpuflow.sweep(workflow, output="out.zarr", cluster="direct", quiet=True)
    u = integrate(lambda t: SZ + 3 * np.cos(2 * t) * SX, 0, np.pi)
    assert_solves(result.sel(A=3, k=1), u, np.pi)
    workflow["operators"]["V"] = convert(2 * SX)
    with pytest.raises(gpuflow.WorkflowError, match=r"operators\.V differs"):
        gpuflow.sweep(workflow, output="out.zarr", cluster="direct", quiet=True)


def test_the_deepest_expression_can_be_sent_to_workers():
    names = {f"x{i + 1}": f"cos(x{i})" for i in range(190)}
    names |= {f"m{i + 1}": f"conj(m{i})" for i in range(190)}
    document = Document.read(
        {
            "workflow": "floquet",
            "parameters": names | {"m0": "exp(x0*sx)"},
            "sweep": {"x0": [1]},
            "steps": [{"kick": "x190*sx + m190"}],
        }
    )
    workload = registry.build(registry.settings_of(document), document)
    solution = pickle.loads(pickle.dumps(workload)).solver(CPU).compute(Batch(np.arange(1), {}))
    assert solution.status == 1


def test_a_function_is_not_an_expression():
    workflow = {"workflow": "floquet", "parameters": {"T": 1}, "hamiltonian": lambda t: SZ}
    with pytest.raises(gpuflow.WorkflowError, match=r"^hamiltonian: a Python function"):
        gpuflow.sweep(workflow)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_overflow_in_a_workflow_warns_of_nothing():
    assert sweep(QUBIT.replace("gap*sx", "exp(200*A)*sx")).exit_code == 3


@pytest.mark.parametrize(
    ("before", "typed", "offered"),
    [
        (["sweep", "a.yaml", "--backend"], "", list(get_args(Settings.__annotations__["backend"]))),
        (["sweep", "a.yaml", "--cluster"], "a", ["auto", "allocation"]),
        (["new"], "lat", ["lattice-bulk", "lattice-strip"]),
        (["bench"], "fl", ["floquet"]),
        ([], "ca", ["cancel"]),
    ],
)
def test_shell_completion(before, typed, offered):
    completer = ShellComplete(main, {}, "gpuflow", "_GPUFLOW_COMPLETE")
    assert [item.value for item in completer.get_completions(before, typed)] == offered

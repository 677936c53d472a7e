"""The result store: its contents, resuming it, and what is never done to it."""

import json
import os
import time
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import QUBIT, files_of, sweep

from gpuflow.engine.store import creation, lease, record
from gpuflow.engine.store.location import Location
from gpuflow.workloads.floquet.solver import HamiltonianSolver

pytestmark = pytest.mark.filterwarnings("error")
WITH_MODES = QUBIT + "save: modes\n"


@pytest.fixture
def computed(monkeypatch):
    """The points that the solver is asked for. Those in `computed.failing` raise."""

    class Log(list):
        failing = ()

    log, compute = Log(), HamiltonianSolver.solve

    def spy(self, batch):
        if set(batch.points) & set(log.failing):
            raise RuntimeError("scripted fault")
        log.extend(batch.points)
        return compute(self, batch)

    monkeypatch.setattr(HamiltonianSolver, "solve", spy)
    return log


def load(path="case.zarr"):
    return xr.open_zarr(path, chunks=None).load()


def assert_same_results(a, b):
    xr.testing.assert_allclose(a.drop_attrs(), b.drop_attrs(), atol=1e-12)


def test_contents():
    text = WITH_MODES.replace("omega: 1.5,", "omega: 2 + bias, z: A + 1j*bias, drive: cos(t),")
    assert sweep(text).exit_code == 0
    result = load()
    assert result.modes.dims == ("bias", "A", "basis", "level")
    assert result.modes.encoding["chunks"] == (3, 2, 2, 2)
    assert result.status.dtype == np.uint8
    assert (result.status == 1).all()
    assert set(result.coords) == {"bias", "A", "omega", "T", "z"}
    np.testing.assert_allclose(result["T"], 2 * np.pi / (2 + result.bias))
    np.testing.assert_array_equal(result.z, 1j * result.bias + result.A)
    assert result.attrs["format_version"] == 1
    assert result.attrs["seconds"] > 0
    assert json.loads(result.attrs["workflow"])["tolerance"] == 1e-8
    assert json.loads(result.attrs["versions"])["numpy"] == np.__version__
    assert result.attrs["devices"][0].startswith("CPU")
    assert any("LAPACK" in solver for solver in result.attrs["solvers"])
    assert not Path("case.zarr", lease.FOLDER).exists()


def test_a_failed_task_leaves_a_store_that_opens_and_resumes(computed):
    sweep(WITH_MODES, "-o", "whole.zarr")
    computed.failing = [34]
    failed = sweep(WITH_MODES)
    assert failed.exit_code == 1
    assert "scripted fault" in failed.output
    assert "To resume" in failed.output
    partial = load()
    missing = partial.status.values == 0
    assert 0 < missing.sum() < 35
    assert np.isnan(partial.quasienergy.values[missing]).all()
    assert np.isnan(partial.modes.values[missing].imag).all()

    computed.failing = []
    computed.clear()
    assert sweep(WITH_MODES, "--set", "chunks.A=5").exit_code == 0
    assert sorted(computed) == np.flatnonzero(missing).tolist()
    assert_same_results(load(), load("whole.zarr"))


def test_a_finished_store_is_left_as_it_is(computed):
    text = QUBIT.replace("gap*sx", "gap/A*sx")  # with chunks that are all NaN
    assert sweep(text, "--set", "chunks.A=1").exit_code == 3
    before = files_of("case.zarr")
    computed.clear()
    again = sweep(text)
    assert again.exit_code == 3
    assert "7 points invalid (status 3), first at bias = -1, A = 0" in again.output
    assert not computed
    assert files_of("case.zarr") == before


def flip(path):
    data = bytearray(path.read_bytes())
    data[3] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [flip, Path.unlink, lambda p: os.truncate(p, 5), lambda p: os.truncate(p, 0)]
)
@pytest.mark.parametrize(
    ("chunk", "points"),
    [
        ("modes/c/2/1/0/0", [32, 33]),
        ("status/c/2/1", [32, 33]),
        ("error/c/0/2", [4, 9, 14]),
        ("A/c/0", []),
    ],
)
def test_a_damaged_chunk_is_computed_again(computed, damage, chunk, points):
    sweep(WITH_MODES)
    before = load()
    damage(Path("case.zarr", chunk))
    computed.clear()
    assert sweep(WITH_MODES).exit_code == 0
    assert computed == points
    assert_same_results(load(), before)


@pytest.mark.parametrize(
    "text",
    [
        "# a comment\n" + QUBIT.replace("{omega: 1.5, gap: 0.3}", "{gap: 3e-1, omega: 3/2}"),
        QUBIT.replace("gap*sx", "0.3 * (sx)"),
        QUBIT.replace("gap", "tunnelling").replace("omega: 1.5", "omega: 1.5, unused: 7"),
        QUBIT.replace("{start: 0, stop: 4, num: 5}", "[0, 1, 2, 3, 4]"),
        QUBIT.replace("A*cos(omega*t)", "drive") + "operators: {drive: A*cos(omega*t)}\n",
        QUBIT + "tolerance: 0.00000001\nsave: []\nversion: 1\nmethod: propagator\n",
    ],
)
def test_the_same_run_written_differently(computed, text):
    sweep(QUBIT)
    computed.clear()
    assert sweep(text).exit_code == 0
    assert not computed


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            QUBIT.replace("gap: 0.3", "gap: 0.3000000001"),
            "parameters.gap was 0.3 and is 0.3000000001",
        ),
        (QUBIT.replace("gap*sx", "gap*sy"), "hamiltonian differs"),
        (QUBIT.replace("num: 5", "num: 6"), "sweep.A was 5 values from 0 to 4 and is 6 values"),
        (QUBIT.replace("{start: 0, stop: 4, num: 5}", "[0, 1, 2.5, 3, 4]"), "sweep.A differs"),
        (
            "\n".join(QUBIT.splitlines()[i] for i in (0, 1, 2, 4, 3, 5, 6)),
            "sweep was bias, A and is A, bias",
        ),
        (QUBIT + "tolerance: 1e-9\n", "tolerance was 1e-08 and is 1e-09"),
        (WITH_MODES, "save was empty and is modes"),
    ],
)
def test_a_different_run_is_refused(text, words):
    sweep(QUBIT)
    before = files_of("case.zarr")
    result = sweep(text)
    assert result.exit_code == 2
    assert words in result.output
    assert files_of("case.zarr") == before


def test_a_changed_input_file_is_noticed():
    text = QUBIT.replace("gap*sx", "load('h.npy')")
    np.save("h.npy", np.eye(2))
    sweep(text)
    np.save("h.npy", np.eye(2, dtype=int))
    assert sweep(text).exit_code == 0
    np.save("h.npy", 2 * np.eye(2))
    assert "the file h.npy differs" in sweep(text).output


def test_overwrite_replaces_only_what_gpuflow_wrote():
    sweep(WITH_MODES)
    Path("case.zarr/notes.txt").write_text("mine")
    Path("case.zarr/propagator").mkdir()
    assert "did not write" in sweep(QUBIT, "--overwrite", "--set", "save=propagator").output
    assert sweep(QUBIT, "--overwrite", "--set", "sweep.A.num=2").exit_code == 0
    assert load().status.shape == (7, 2)
    assert not Path("case.zarr/modes").exists()
    assert Path("case.zarr/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "output",
    [
        "folder",
        "folder/data.txt",
        "folder/data.txt/x",
        "other.zarr",
        ".",
        "case.yaml",
        "h.zarr/inside",
    ],
)
def test_anything_else_is_left_alone(output):
    import zarr

    Path("folder").mkdir()
    Path("folder/data.txt").write_text("mine")
    zarr.open_group("other.zarr", mode="w", attributes={"format_version": 1})
    zarr.create_array("h.zarr", data=np.eye(2))
    text = QUBIT.replace("gap*sx", "load('h.zarr')")
    Path("case.yaml").write_text(text)
    before = files_of(".")
    assert sweep(text, "--overwrite", "-o", output).exit_code == 2
    assert files_of(".") == before


def test_a_newer_format_is_left_alone():
    sweep(QUBIT)
    record.update_attributes(
        Location(str(Path("case.zarr").resolve())), lambda a: a | {"format_version": 2}
    )
    assert "newer gpuflow" in sweep(QUBIT, "--overwrite").output


def test_a_store_whose_creation_was_cut_short(monkeypatch):
    sweep(WITH_MODES)

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(creation, "_restored", die)
        assert sweep(QUBIT, "--overwrite").exit_code == 130
    assert sweep(QUBIT).exit_code == 0
    assert (load().status == 1).all()


@pytest.mark.parametrize("output", ["a [b]*/c d.zarr", "memory://results/case.zarr"])
def test_unusual_places(computed, output):
    assert sweep(QUBIT, "-o", output).exit_code == 0
    assert sweep(QUBIT, "-o", output).exit_code == 0
    assert len(computed) == 35
    assert sweep(WITH_MODES, "-o", output, "--overwrite").exit_code == 0
    assert load(output).modes.notnull().all()


def test_two_runs_cannot_write_one_store():
    with lease.hold(str(Path("case.zarr").resolve()), "first"):
        result = sweep(QUBIT, "--overwrite")
    assert result.exit_code == 2
    assert (
        f"another run is writing {Path('case.zarr').resolve()} (process {os.getpid()}"
        in result.output
    )


@pytest.mark.parametrize(("age", "status"), [(5, 2), (100, 0)])
def test_a_lock_from_another_machine_expires(age, status):
    claim = {"run": "x", "host": "elsewhere", "pid": 1, "started": 0, "renewed": time.time() - age}
    Location(str(Path("case.zarr").resolve())).create(
        f"{lease.FOLDER}/1", json.dumps(claim).encode()
    )
    assert sweep(QUBIT).exit_code == status


def test_a_run_that_loses_its_lock_writes_nothing(monkeypatch):
    compute = HamiltonianSolver.solve

    def taken_over(self, batch):
        Path("case.zarr", lease.FOLDER, "2").write_text('{"run": "another"}')
        return compute(self, batch)

    monkeypatch.setattr(HamiltonianSolver, "solve", taken_over)
    result = sweep(QUBIT)
    assert result.exit_code == 1
    assert "another run took the store over" in result.output
    assert (load().status == 0).all()
    assert Path("case.zarr", lease.FOLDER, "2").exists()

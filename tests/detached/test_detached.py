"""Runs that outlive their command, and following and cancelling them."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import (
    ANY_PORT,
    LONG,
    QUBIT,
    assert_all_end,
    assert_as_direct,
    command,
    driver_of,
    files_of,
    start,
    status_of,
    sweep,
    wait_until,
    with_fault,
    write,
    written,
)

import gpuflow
from gpuflow.detached import files
from gpuflow.detached.job import cancel as cancel_run
from gpuflow.engine.request import Detached
from gpuflow.engine.store import run_note
from gpuflow.engine.store.location import Location

DIRECT = {"cluster": "direct", "backend": "numpy", "quiet": True}


@gpuflow.workload(outputs={"y": ()}, batched=False)
def gated(x):
    """From x = 20 on it waits for a file, a little at each point."""
    import time

    if x >= 20 and not Path("go").exists():
        time.sleep(0.3)
    return {"y": np.log(x)}


GATED = {"workflow": gated, "sweep": {"x": range(40)}, "chunks": {"x": 10}}


@pytest.mark.slow
def test_a_detached_run_outlives_its_shell_is_cancelled_and_resumes():
    options = ["--detach", "--cluster", "cpu", "--workers", "1", *ANY_PORT]
    program = [sys.executable, "-m", "gpuflow", "sweep", write(LONG), *options]
    with subprocess.Popen(
        ["sh", "-c", '"$@"; echo "status $?"; exec sleep 60', "sh", *program],
        env=os.environ | with_fault("stalls in its second batch"),
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        said = "".join(iter(shell.stdout.readline, "status 0\n"))
        os.killpg(shell.pid, signal.SIGHUP)
    wait_until(lambda: Path("stalled").exists() and status_of()["done"])
    status = status_of()
    assert (status["state"], status["log"]) == ("running", str(Path("case.zarr.log").resolve()))
    assert (status["rate"], status["seconds_left"]) == (None, None)
    assert f"Dashboard  {status['dashboard']}" in said
    assert f"Log        {status['log']}" in said
    assert "another run is writing" in sweep(LONG, "--detach").output
    family = [driver_of(), *driver_of().children(recursive=True)]
    assert command("cancel", "case.zarr").output.startswith("Cancelled")
    assert_all_end(family)
    assert command("status", "case.zarr", "--watch").exit_code == 130
    assert "State      cancelled" in command("status", "case.zarr").output
    log = Path("case.zarr.log").read_text()
    assert [x for x in ("Plan  ", "has joined", "Cancelled.") if x not in log] == []
    assert "kept from before" in sweep(LONG).output
    assert (status_of()["state"], Path("case.zarr/.run").exists()) == ("finished", False)
    assert_as_direct(LONG, xr.open_zarr("case.zarr"))


def test_a_submitted_function_dies_and_is_submitted_again(capsys):
    job = gpuflow.submit(GATED, output="case.zarr", **DIRECT)
    assert (job.status()["running"], job.dashboard) == (True, None)
    wait_until(written)
    driver_of().kill()
    with pytest.raises(gpuflow.RunError, match="is dead"):
        job.result()
    assert gpuflow.status("case.zarr") == status_of()
    assert "State      dead" in command("status", "case.zarr").output
    again = gpuflow.submit(GATED, output="case.zarr", **DIRECT)
    job.cancel()  # that of the dead run leaves the new one alone
    threading.Timer(0.5, Path("go").touch).start()
    watched = command("status", "case.zarr", "--watch")
    assert (watched.exit_code, "Progress" in watched.output) == (3, True)
    with pytest.warns(UserWarning, match="1 point flagged"):
        result = again.result()
    np.testing.assert_array_equal(result.y[1:], np.log(result.x[1:]))
    assert capsys.readouterr().out == ""


def test_a_run_in_the_foreground_can_be_cancelled_too():
    def cancel():
        wait_until(written)
        cancel_run(str(Path("case.zarr").resolve()))

    canceller = threading.Thread(target=cancel)
    canceller.start()
    with pytest.raises(gpuflow.RunError, match="cancelled"):
        gpuflow.sweep(GATED, output="case.zarr", **DIRECT)
    canceller.join()
    assert status_of()["state"] == "cancelled"
    assert 0 < status_of()["done"] < 40


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (QUBIT.replace("gap*sx", "gep*sx"), [], "did you mean 'gap'"),
        (QUBIT, ["--keep-open"], "has no terminal"),
        (QUBIT.replace("0.3", "0.4"), [], "case.yaml:1: output: "),
    ],
)
def test_bad_input_starts_nothing(text, options, cause):
    sweep(QUBIT)
    write(text)
    before = files_of(".")
    result = sweep(text, "--detach", *options)
    assert (result.exit_code, cause in result.output) == (2, True), result.output
    assert files_of(".") == before


def test_a_submitted_run_needs_a_store():
    with pytest.raises(gpuflow.WorkflowError, match="needs a store"):
        gpuflow.submit(GATED, **DIRECT)


def test_cancel_without_a_run():
    assert command("cancel", "absent.zarr").exit_code == 2
    sweep(QUBIT)
    before = files_of(".")
    assert command("cancel", "case.zarr").output.startswith("No run is writing")
    assert files_of(".") == before


def queued_note(**changes):
    note = run_note.RunNote("gpuflow-0", "queued", "svd", {"batch": 7}, "someone", "a", job="12")
    vars(note).update(changes)
    note.write(Location(str(Path("case.zarr").resolve())))


def test_a_queued_run_is_seen_and_cancelled_where_there_is_no_slurm(monkeypatch):
    monkeypatch.setenv("PATH", "")
    queued_note()
    assert [status_of()[x] for x in ("state", "job", "missing")] == ["queued", "12", 7]
    assert command("cancel", "case.zarr").exit_code == 0
    assert status_of()["state"] == "cancelled"
    assert sweep(QUBIT).exit_code == 0


@pytest.mark.parametrize("contents", ["", "[]", json.dumps({"state": "odd"})])
def test_a_garbled_note_is_passed_over(contents):
    sweep(QUBIT)
    write(contents, "case.zarr/.run/note.json")
    assert status_of()["state"] == "finished"


def test_a_job_loads_only_the_file_that_was_submitted():
    detached = Detached("gpuflow-0", str(Path("a.log").resolve()))
    digest = files.save("the run", detached)
    assert files.load(detached, digest) == "the run"
    assert files.job_folder(detached).stat().st_mode & 0o077 == 0
    (path,) = files.job_folder(detached).iterdir()
    path.write_bytes(files.packed("another run"))
    with pytest.raises(gpuflow.RunError, match="not the file that was submitted"):
        files.load(detached, digest)


@pytest.mark.slow
def test_of_two_submits_at_once_the_loser_leaves_the_log_alone():
    arguments = "sweep", write(LONG), "--detach", "--cluster=cpu", "--workers=1", *ANY_PORT
    environment = os.environ | with_fault("is slow until told")
    with start(*arguments, env=environment) as one, start(*arguments, env=environment) as other:
        said = one.stdout.read() + other.stdout.read()
    command("cancel", "case.zarr")
    assert sorted([one.returncode, other.returncode]) == [0, 2], said
    log = Path("case.zarr.log").read_text()
    assert (log.count("The driver starts"), "Plan  " in log, "\0" in log) == (1, True, False)

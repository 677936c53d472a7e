"""Runs in real processes that meet a fault, and end with the results of an undisturbed one."""

import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import soak
import xarray as xr
from commands import (
    ANY_PORT,
    LONG,
    QUBIT,
    assert_all_end,
    assert_as_direct,
    dask_cluster,
    start,
    status_of,
    sweep,
    wait_until,
    with_fault,
    write,
)

import gpuflow

pytestmark = pytest.mark.slow
ONE_WORKER = ("--cluster", "cpu", "--workers", "1", *ANY_PORT)


def finished(text, fault="none", options=ONE_WORKER):
    with start("sweep", write(text), *options, env=os.environ | with_fault(fault)) as process:
        said = process.stdout.read()
    return process.returncode, said


@pytest.mark.parametrize("death", [signal.SIGINT, signal.SIGHUP])
def test_an_interrupted_run_leaves_no_process_and_resumes(death):
    text = LONG
    with start("sweep", write(text), "--cluster", "cpu", "--workers", "1", *ANY_PORT) as process:
        wait_until(lambda: Path("case.zarr/status/c/1/0").exists() or process.poll() is not None)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(death)
        said = process.stdout.read()
    assert (process.returncode, "To resume: gpuflow sweep case.yaml" in said) == (130, True)
    assert status_of()["state"] == "interrupted"
    assert status_of()["command"].startswith(f"cd {Path.cwd()} && gpuflow sweep case.yaml")
    assert_all_end(children)
    finished = int((xr.open_zarr("case.zarr", chunks=None).status == 1).sum())
    assert 0 < finished < 600
    assert f"{finished} points kept from before" in sweep(text).output
    assert_as_direct(text, xr.open_zarr("case.zarr"))


def test_a_short_soak():
    kills, _ = soak.run(runs=4, seed=0, most_for_a_store=4)
    assert kills.keys() == set(soak.VICTIMS)


def test_a_scheduler_that_dies():
    with dask_cluster() as (address, add_worker):
        add_worker(FAULT="waits for a second worker")
        with start("sweep", write(LONG), "--cluster", address) as process:
            wait_until(Path("waiting").exists)
            add_worker.scheduler.kill()
            said = process.stdout.read()
    assert (process.returncode, "the scheduler no longer answers" in said) == (1, True), said
    assert sweep(LONG).exit_code == 0


def test_damaged_chunks_are_mended_by_other_workers():
    sweep(QUBIT)
    Path("case.zarr/quasienergy/c/0/0/0").unlink()
    os.truncate("case.zarr/error/c/1/1", 9)
    flipped = Path("case.zarr/quasienergy/c/2/2/0")
    flipped.write_bytes(bytes([flipped.read_bytes()[0] ^ 1]) + flipped.read_bytes()[1:])
    assert status_of()["missing"] == 6 + 6 + 1
    status, said = finished(QUBIT, options=("--cluster", "cpu", "--workers", "2", *ANY_PORT))
    assert (status, "22 points kept from before" in said) == (0, True)
    assert_as_direct(QUBIT, xr.open_zarr("case.zarr"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_disk():
    status, said = finished(LONG, "fills the disk")
    assert (status, "No space left on device" in said, "To resume" in said) == (1, True, True)
    assert 0 < status_of()["done"] < 100
    assert sweep(LONG).exit_code == 0
    assert_as_direct(LONG, xr.open_zarr("case.zarr"))


def test_a_second_run_is_refused_and_status_sees_the_first():
    environment = os.environ | with_fault("waits for a second worker")
    with start("sweep", write(QUBIT), *ONE_WORKER, env=environment) as first:
        wait_until(Path("waiting").exists)
        status, said = finished(QUBIT, options=("--cluster", "direct"))
        assert (status, f"(process {first.pid} on" in said) == (2, True)
        assert (status_of()["running"], status_of()["missing"]) == (True, 35)
        Path("second").touch()
    assert (first.returncode, status_of()["running"]) == (0, False)
    assert_as_direct(QUBIT, xr.open_zarr("case.zarr"))


def test_a_batch_that_is_out_of_memory_is_halved():
    assert finished(QUBIT, "has little memory")[0] == 0
    assert_as_direct(QUBIT, xr.open_zarr("case.zarr"))


@pytest.mark.gpu
def test_a_batch_that_is_out_of_device_memory_is_halved():
    text = "workflow: svd\ninput: {random: [300, 64, 64]}\nsave: vectors\nchunks: {batch: 300}\n"
    environment = os.environ | {"CUPY_GPU_MEMORY_LIMIT": str(8 * 2**20)}
    with start("sweep", write(text), "--cluster=direct", "--backend=cupy", env=environment) as run:
        said = run.stdout.read()
    assert run.returncode == 0, said
    expected = gpuflow.sweep("case.yaml", output="cpu.zarr", cluster="direct", backend="numpy")
    np.testing.assert_allclose(
        xr.open_zarr("case.zarr").singular_value, expected.singular_value, atol=1e-12
    )


@pytest.mark.parametrize(
    ("fault", "words", "missing"),
    [
        (
            "fails at the start",
            [
                "At bias[0:1] A[0:5] and bias[1:2]",
                "(from bias = -1, A = 0): ArithmeticError: scripted",
                "16 more",
            ],
            100,
        ),
        ("always dies at one point", ["bias[", "KilledWorker"], None),
    ],
)
def test_a_task_that_always_fails_stops_no_other(fault, words, missing, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES", "0")
    status, said = finished(LONG, fault)
    assert status == 1
    assert [word for word in words if word not in said] == [], said
    assert status_of()["missing"] == missing if missing else status_of()["done"] > 0
    assert sweep(LONG).exit_code == 0
    assert_as_direct(LONG, xr.open_zarr("case.zarr"))

"""Runs on real Dask clusters, in real processes, all on loopback."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
import xarray as xr
from commands import QUBIT, command, line_starting, start, sweep, wait_until, write
from distributed import Client, LocalCluster, get_task_stream

import gpuflow
from gpuflow.backends.devices import visible_gpus

LONG = QUBIT.replace("num: 7", "num: 120").replace("{bias: 3, A: 2}", "{bias: 1}")
ANY_PORT = ("--dashboard", "127.0.0.1:0")
needs_no_gpu = pytest.mark.skipif(bool(visible_gpus()), reason="this machine has a GPU")


def assert_as_direct(text, result):
    assert sweep(text, "-o", "direct.zarr", "--overwrite").exit_code == 0
    direct = xr.open_zarr("direct.zarr", chunks=None)
    assert (result.status == 1).all()
    np.testing.assert_allclose(result.quasienergy, direct.quasienergy, atol=1e-8)


def assert_all_end(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(running, processes)), seconds=30)


@pytest.fixture(scope="module")
def cluster():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=2, **settings) as started:
        yield started


def test_the_command_starts_and_stops_its_own_cluster():
    options = ("--cluster", "cpu", "--workers", "2", "--keep-open")
    with start("sweep", write(QUBIT), *options, *ANY_PORT) as process:
        try:
            assert line_starting(process, "Runs on").startswith("cpu cluster, 2 workers with numpy")
            dashboard = line_starting(process, "Dashboard")
            line_starting(process, "The dashboard stays")
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert b"bokeh" in direct.open(dashboard).read()
            children = psutil.Process(process.pid).children(recursive=True)
            sockets = [c for child in children for c in child.net_connections()]
            assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
    assert_all_end(children)
    assert_as_direct(QUBIT, xr.open_zarr("case.zarr"))


@pytest.mark.parametrize(
    ("death", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130)]
)
def test_a_killed_run_leaves_no_process_and_resumes(death, status):
    text = LONG
    with start("sweep", write(text), "--cluster", "cpu", "--workers", "1", *ANY_PORT) as process:
        wait_until(lambda: Path("case.zarr/status/c/1/0").exists() or process.poll() is not None)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(death)
        said = process.stdout.read()
    assert process.returncode == status
    assert ("To resume: gpuflow sweep case.yaml" in said) == (status == 130)
    assert_all_end(children)
    finished = int((xr.open_zarr("case.zarr", chunks=None).status == 1).sum())
    assert 0 < finished < 600
    assert f"{finished} points kept from before" in sweep(text).output
    assert_as_direct(text, xr.open_zarr("case.zarr"))


def test_a_running_scheduler(cluster):
    with Client(cluster, set_as_default=False) as client, get_task_stream(client) as stream:
        result = command(
            "sweep", write(QUBIT), "--cluster", cluster.scheduler_address, "--backend", "numpy"
        )
        plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
    assert result.exit_code == 0
    assert "running Dask cluster, 2 workers" in result.output
    assert_as_direct(QUBIT, xr.open_zarr("case.zarr"))
    assert stream.data
    for task in stream.data:
        assert task["key"][0].startswith("floquet-")
        assert task["key"][1].startswith("bias[")
    assert "gpuflow" not in str(plugins)


def test_the_current_client_is_used_and_left_open(cluster, capsys, monkeypatch):
    monkeypatch.setattr("gpuflow.engine.graph._LEAST_WINDOW", 4)
    monkeypatch.setattr("gpuflow.engine.graph._WINDOW_PER_THREAD", 0)
    workflow = {
        "workflow": "floquet",
        "sweep": {"g": np.linspace(0, 1, 40)},
        "chunks": {"g": 1},
        "steps": [{"kick": "g*sx"}],
    }
    with Client(cluster) as client:
        result = gpuflow.sweep(workflow, backend="numpy")
        assert client.submit(abs, -1).result() == 1
    assert "running Dask cluster" in capsys.readouterr().out
    np.testing.assert_allclose(result.quasienergy[:, 1], result.g, atol=1e-14)


@needs_no_gpu
def test_a_back_end_that_the_workers_lack(cluster):
    result = command(
        "sweep", write(QUBIT), "--cluster", cluster.scheduler_address, "--backend", "cupy"
    )
    assert result.exit_code == 2
    assert "cuda12 or cuda13" in result.output
    assert not Path("case.zarr").exists()


def test_inside_a_running_event_loop_as_in_a_notebook(cluster):
    async def cell():
        return gpuflow.sweep(write(QUBIT), cluster=cluster.scheduler_address, backend="numpy")

    assert_as_direct(QUBIT, asyncio.run(cell()))


def test_tracking_does_not_depend_on_the_workers(cluster):
    text = QUBIT + "track: bias\n"
    assert_as_direct(
        text, gpuflow.sweep(write(text), cluster=cluster.scheduler_address, backend="numpy")
    )


def test_a_script_without_a_main_guard():
    script = (
        "import os, gpuflow\nprint('script ran')\nbefore = dict(os.environ)\n"
        "result = gpuflow.sweep('case.yaml', cluster='cpu', workers=1, dashboard=':0', quiet=True)\n"
        "print(int(result.status.sum()), os.environ.get('MKL_NUM_THREADS') == before.get('MKL_NUM_THREADS'))\n"
    )
    write(QUBIT)
    done = subprocess.run([sys.executable, write(script, "s.py")], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("script ran\n35 True\n", "")


def test_workers_that_cannot_start(monkeypatch):
    write("raise OSError('scripted fault')", "broken.py")
    monkeypatch.setenv("DASK_DISTRIBUTED__WORKER__PRELOAD", "['./broken.py']")
    with start("sweep", write(QUBIT), "--cluster", "cpu", "--workers", "1", *ANY_PORT) as process:
        assert "the cluster did not start: OSError: scripted fault" in process.stdout.read()
    assert process.returncode == 1


def test_a_port_that_is_taken_or_silent(monkeypatch):
    monkeypatch.setattr("gpuflow.engine.graph._CONNECT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        taken = command("sweep", write(QUBIT), "--cluster", "cpu", "--dashboard", address)
        silent = command("sweep", write(QUBIT), "--cluster", f"tcp://{address}")
    assert (taken.exit_code, silent.exit_code) == (2, 2)
    assert "cannot listen" in taken.output
    assert "no Dask scheduler answers" in silent.output
    assert not Path("case.zarr").exists()


@needs_no_gpu
@pytest.mark.parametrize("option", ["--cluster=cuda", "--backend=cupy"])
def test_only_auto_falls_back(option):
    result = command("sweep", write(QUBIT), option)
    assert result.exit_code == 2
    assert "install" in result.output
    assert "cpu cluster" in command("sweep", "case.yaml", "--dry-run").output


@pytest.mark.skipif(not find_spec("dask_cuda"), reason="dask-cuda, of the ci extra, is missing")
def test_each_worker_uses_its_own_gpu_and_no_other():
    Path("log").mkdir()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent / "stand_in_gpus"), *sys.path]),
        "GPU_LOG": str(Path("log").resolve()),
        "CUDA_VISIBLE_DEVICES": "3,1",
    }
    text = "workflow: floquet\nsweep: {g: range(64)}\nchunks: {g: 1}\nsteps: [{kick: g*jx(2)/99}]\n"
    with start("sweep", write(text), *ANY_PORT, env=environment) as process:
        said = process.stdout.read()
    assert process.returncode == 0, said
    assert "cuda cluster" in said
    processes, gpus = zip(*(path.name.split("-") for path in Path("log").iterdir()), strict=True)
    assert sorted(gpus) == ["1", "3"]
    assert len({*processes, str(process.pid)}) == 3
    result = xr.open_zarr("case.zarr")
    assert result.attrs["devices"] == ["Stand-in 1", "Stand-in 3"]
    np.testing.assert_allclose(result.quasienergy[:, 3], result.g / 99, atol=1e-14)


@pytest.mark.gpu
def test_a_cuda_cluster_finishes_what_the_cpu_began():
    sweep(QUBIT)
    Path("case.zarr/status/c/1/1").unlink()
    result = command("sweep", "case.yaml", *ANY_PORT)
    assert "cuda cluster" in result.output
    finished = xr.open_zarr("case.zarr")
    assert visible_gpus()[0].name in finished.attrs["devices"]
    assert_as_direct(QUBIT, finished)

"""Runs on real Dask clusters, in real processes, all on loopback."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
import xarray as xr
from commands import (
    ANY_PORT,
    LONG,
    QUBIT,
    assert_all_end,
    assert_as_direct,
    command,
    dask_cluster,
    line_starting,
    start,
    sweep,
    wait_until,
    with_tls,
    write,
)
from distributed import Client, LocalCluster, get_task_stream

import gpuflow
from gpuflow.backends.cuda.devices import visible_gpus
from gpuflow.engine.plan import _TASK_CHUNKS

needs_no_gpu = pytest.mark.skipif(bool(visible_gpus()), reason="this machine has a GPU")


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
    monkeypatch.setattr("gpuflow.engine.executors.in_flight._LEAST_WINDOW", 4)
    monkeypatch.setattr("gpuflow.engine.executors.in_flight._WINDOW_PER_THREAD", 0)
    monkeypatch.setattr("gpuflow.engine.plan._TASK_CHUNKS", 5)
    workflow = {
        "workflow": "floquet",
        "sweep": {"g": np.linspace(0, 1, 40)},
        "chunks": {"g": 1},
        "steps": [{"kick": "g*sx"}],
    }
    totals = []

    def on_the_dashboard(dask_scheduler):
        states = dask_scheduler.task_prefixes["floquet"].states
        return sum(states.values()) - states["forgotten"]

    def look(*_):
        totals.append(client.run_on_scheduler(on_the_dashboard))

    monkeypatch.setattr("gpuflow.report.progress.Reporter.advanced", look)
    with Client(cluster) as client:
        result = gpuflow.sweep(workflow, backend="numpy")
        wait_until(lambda: on_the_dashboard(cluster.scheduler) == 0)
        assert totals == [len(totals)] * len(totals)
        assert len(totals) > 4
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


def test_a_scheduler_file_and_dask_s_configured_address(cluster):
    write(f'{{"address": "{cluster.scheduler_address}"}}', "sub/scheduler.json")
    by_file = write(QUBIT + "cluster: scheduler.json\n", "sub/case.yaml")
    assert "running Dask cluster, 2 workers" in command("sweep", by_file).output
    with dask.config.set(scheduler_address=cluster.scheduler_address):
        assert "running Dask cluster" in command("sweep", write(QUBIT), "--dry-run").output
        assert "cpu cluster" in command("sweep", "case.yaml", "--dry-run", "--cluster=cpu").output


def test_a_run_is_submitted_to_a_client_s_cluster(cluster):
    with Client(cluster) as client:
        job = gpuflow.submit(write(QUBIT), backend="numpy", quiet=True)
        assert job.dashboard in (client.dashboard_link, None)  # it may have finished already
        assert_as_direct(QUBIT, job.result())
    assert "running Dask cluster, 2 workers" in Path("case.zarr.log").read_text()


def test_a_worker_that_the_user_started_is_tuned(cluster):
    @gpuflow.workload(outputs={"faults": ()}, batched=False, version="1")
    def faults(x):
        """With Dask's own setting, each of these arrays would fault in its pages again."""
        import resource

        np.ones(2**20)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(20):
            np.ones(2**18)
        return {"faults": resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before}

    keys = {"workflow": faults, "sweep": {"x": range(8)}}
    result = gpuflow.sweep(keys, cluster=cluster.scheduler_address, backend="numpy", quiet=True)
    assert result.faults.min() < 2**18 * 8 / 4096 or sys.platform != "linux"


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
    monkeypatch.setattr("gpuflow.engine.executors.connection._CONNECT_SECONDS", 0.2)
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
@pytest.mark.parametrize(
    ("visible", "options"), [("3,1", []), ("3,0,1", ["--set", "cluster.devices=[2, 0]"])]
)
def test_each_worker_uses_its_own_gpu_and_no_other(visible, options):
    Path("log").mkdir()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(
            [str(Path(__file__).parents[2] / "support/stand_in_gpus"), *sys.path]
        ),
        "GPU_LOG": str(Path("log").resolve()),
        "CUDA_VISIBLE_DEVICES": visible,
    }
    text = (
        "workflow: floquet\nsweep: {g: range(64)}\nchunks: {g: 1}\nsteps: [{kick: g*jx(16)/999}]\n"
    )
    with start("sweep", write(text), *ANY_PORT, *options, env=environment) as process:
        said = process.stdout.read()
    assert process.returncode == 0, said
    assert "cuda cluster" in said
    shares = re.findall(r"Share +GPU (\d) on \S+ \(Stand-in \1\): (\d+)%, .* points/s", said)
    assert [gpu for gpu, _ in shares] == ["1", "3"]
    assert abs(sum(int(percent) for _, percent in shares) - 100) <= 1
    processes, gpus = zip(*(path.name.split("-") for path in Path("log").iterdir()), strict=True)
    assert sorted(gpus) == ["1", "3"]
    assert len({*processes, str(process.pid)}) == 3
    result = xr.open_zarr("case.zarr")
    assert result.attrs["devices"] == ["Stand-in 1", "Stand-in 3"]
    np.testing.assert_allclose(result.quasienergy[:, 17], result.g / 999, atol=1e-14)


@pytest.mark.gpu
def test_a_cuda_cluster_finishes_what_the_cpu_began():
    sweep(QUBIT)
    Path("case.zarr/status/c/1/1").unlink()
    result = command("sweep", "case.yaml", *ANY_PORT)
    assert "cuda cluster" in result.output
    finished = xr.open_zarr("case.zarr")
    assert visible_gpus()[0].name in finished.attrs["devices"]
    assert_as_direct(QUBIT, finished)


def write_job_of_two_tasks():
    values = np.arange(_TASK_CHUNKS + 1) + 1
    np.save("stack.npy", values.reshape(-1, 1, 1))
    write("workflow: svd\ninput: stack.npy\nchunks: {batch: 1}\n")
    return values.tolist()


@pytest.mark.slow
def test_workers_may_join_late_and_work_in_another_folder():
    values = write_job_of_two_tasks()
    with (
        dask_cluster() as (address, add_worker),
        start("sweep", "case.yaml", "--cluster", address) as run,
    ):
        line_starting(run, "Waiting for a worker")
        add_worker(FAULT="waits for a second worker")
        line_starting(run, "Plan")
        add_worker(FAULT="is the second worker")
    assert run.returncode == 0
    assert xr.open_zarr("case.zarr").singular_value.values.ravel().tolist() == values


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("has other code", "has gpuflow 0 (other), but this run has"),
        ("has other files", "does not see the same"),
    ],
)
def test_an_unfit_worker_is_refused_before_anything_is_written(fault, cause):
    with dask_cluster() as (address, add_worker):
        add_worker(FAULT=fault)
        result = command("sweep", write(QUBIT), "--cluster", address)
    assert cause in result.output
    assert (result.exit_code, Path("case.zarr").exists()) == (2, False)


@pytest.mark.slow
def test_an_unfit_worker_that_joins_late_stops_the_run():
    write_job_of_two_tasks()
    with dask_cluster() as (address, add_worker):
        add_worker(FAULT="waits for a second worker")
        with start("sweep", "case.yaml", "--cluster", address) as run:
            line_starting(run, "Plan")
            add_worker(FAULT="has other code")
            assert "has gpuflow 0 (other)" in run.stdout.read()
    assert run.returncode == 1


def test_the_next_run_clears_what_a_killed_one_left_on_the_workers(cluster):
    options = ("--cluster", cluster.scheduler_address, "--backend", "numpy")
    with start("sweep", write(LONG), *options) as run:
        wait_until(lambda: Path("case.zarr/status/c").exists())
        run.kill()
    wait_until(lambda: not cluster.scheduler.tasks)
    assert "gpuflow" in str(list(cluster.scheduler.worker_plugins))
    assert_as_direct(LONG, gpuflow.sweep("case.yaml", cluster=options[1], backend="numpy"))
    assert "gpuflow" not in str(list(cluster.scheduler.worker_plugins))


def test_dask_s_tls_settings_are_honoured(monkeypatch):
    pytest.importorskip("cryptography")
    with_tls(monkeypatch)
    options = ("--cluster", "cpu", "--workers", "1", "--report", "report.html")
    with start("sweep", write(QUBIT), *options, *ANY_PORT) as process:
        said = process.stdout.read()
    assert process.returncode == 0, said
    report = Path("report.html").read_text()
    assert "tls://127.0.0.1" in report
    assert "Dask Performance Report" in report
    assert "floquet" in report


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--cluster", "direct", "--report", "r.html"], "does not use Dask"),
        (
            ["--cluster", "cpu", "--report", "gone/r.html"],
            "must be a .html file that can be written",
        ),
        (["--cluster", "cpu", "--report", "case.yaml"], "must be a .html file"),
        (["--set", "cluster={kind: cpu, devices: [0]}"], "devices: this key goes with kind: cuda"),
        (["--cluster", "gone.json"], "gone.json cannot be read"),
        (["--cluster", "case.yaml"], "is not a scheduler file"),
        (["--cluster", "allocation"], "only inside a Slurm job"),
        (["--cluster", "alocation"], "did you mean 'allocation'"),
        (["--set", "cluster.queue=gpu"], "queue: this key goes with kind: slurm"),
    ],
)
def test_options_that_do_not_fit(options, cause):
    result = command("sweep", write(QUBIT), *options)
    assert (cause in result.output, result.exit_code) == (True, 2)


@pytest.mark.gpu
def test_two_cuda_workers_share_one_gpu_and_one_may_be_killed():
    # So many chunks that even this brief job gives each worker several tasks.
    text = LONG.replace("num: 5", "num: 12").replace("{bias: 1}", "{bias: 1, A: 1}")
    with dask_cluster() as (address, add_worker), Client(address, set_as_default=False) as client:
        victim = add_worker("cuda", FAULT="stalls in its second batch")
        add_worker("cuda", FAULT="waits for a second worker")
        client.wait_for_workers(2, timeout=60)
        with (
            get_task_stream(client) as stream,
            start("sweep", write(text), "--cluster", address) as run,
        ):
            assert "2 workers with cupy" in line_starting(run, "Runs on")
            assert line_starting(run, "GPU use").endswith("/gpu")
            wait_until(lambda: Path("stalled").exists() and client.get_task_stream(), 60)
            Path("second").touch()
            os.killpg(victim.pid, signal.SIGKILL)
        assert (run.returncode, len({task["worker"] for task in stream.data})) == (0, 2)
        assert_as_direct(text, xr.open_zarr("case.zarr", chunks=None))
        (survivor,) = client.scheduler_info()["workers"].values()
    assert {"gpu_utilization", "gpu_memory_used"} <= set(survivor["metrics"])


@pytest.mark.gpu
def test_cpu_and_gpu_workers_each_use_their_own_back_end():
    with dask_cluster() as (address, add_worker), Client(address, set_as_default=False) as client:
        add_worker("cuda")
        add_worker(CUDA_VISIBLE_DEVICES="")
        client.wait_for_workers(2)
        result = gpuflow.sweep(write(LONG), client=client)
    assert sorted(x.startswith("CPU") for x in result.attrs["devices"]) == [False, True]
    assert_as_direct(LONG, result)

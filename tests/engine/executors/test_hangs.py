"""No run waits for ever: it recovers or ends with the cause, and a cancel always ends it."""

import os
import shutil
from contextlib import chdir
from pathlib import Path
from types import ModuleType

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
    driver_of,
    start,
    status_of,
    wait_until,
    with_fault,
    write,
    written,
)
from distributed import Client

import gpuflow
from gpuflow.engine import last_run, pace
from gpuflow.engine.executors import in_flight as window
from gpuflow.engine.executors import own_cluster, watchdog
from gpuflow.engine.pace import Pacer
from gpuflow.engine.tasks.activity import Activity
from gpuflow.inputs.document import Document
from gpuflow.report.progress import Reporter
from gpuflow.workloads import registry

PLUGIN = """
import ctypes, os, time, gpuflow

@gpuflow.workload(outputs={"y": ()}, batched=False)
def awkward(x, how):
    if x == 7:
        if how == 0:
            os.abort()
        open("stuck", "w").close()
        # Through PyDLL a call keeps the GIL, and libc's system waits through any signal.
        time.sleep(600) if how == 1 else ctypes.PyDLL(None).system(b"sleep 60")
    return {"y": 2.0 * x}
"""
AWKWARD = "workflow: awkward\nsweep: {x: range(40)}\nchunks: {x: 3}\nparameters: {how: %d}\n"


def detach(text, *options, **settings):
    arguments = "sweep", write(text), "--plugin", write(PLUGIN, "mine.py"), "--detach", *ANY_PORT
    with start(*arguments, *options, **settings) as process:
        said = process.stdout.read()
    assert process.returncode == 0, said


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_point_that_crashes_its_worker_costs_only_its_chunk(workers):
    detach(AWKWARD % 0, "--cluster=cpu", f"--workers={workers}")
    wait_until(lambda: not status_of()["running"])
    assert [status_of()[key] for key in ("state", "missing")] == ["failed", 3]


@pytest.mark.slow
def test_a_lost_worker_is_replaced_after_the_working_folder_is_removed():
    store, environment = (
        str(Path("case.zarr").resolve()),
        os.environ | with_fault("is slow until told"),
    )
    os.mkdir("gone")
    with chdir("gone"):
        detach(LONG, "-o", store, "--cluster=cpu", "--workers=1", env=environment)
    wait_until(written)
    shutil.rmtree("gone")
    driver_of().children()[0].children()[-1].children()[0].kill()
    Path("told").touch()
    wait_until(lambda: not status_of()["running"], seconds=50)
    assert_as_direct(LONG, xr.open_zarr(store))


@pytest.mark.slow
@pytest.mark.parametrize("cluster", ["cpu", "direct"])
def test_a_point_that_takes_long_is_named_and_a_cancel_ends_it(cluster):
    detach(AWKWARD % 1, f"--cluster={cluster}", *["--workers=1"] * (cluster == "cpu"))
    wait_until(lambda: "x = 7 has been running for" in (status_of()["holdup"] or ""))
    assert status_of()["seconds_left"] is None
    assert "Held up    x = 7" in command("status", "case.zarr").output
    family = [driver_of(), *driver_of().children(recursive=True)]
    assert command("cancel", "case.zarr").exit_code == 0
    assert status_of()["state"] == "cancelled"
    assert_all_end(family)


@pytest.mark.slow
def test_a_cancel_ends_a_run_that_cannot_hear_it(monkeypatch):
    monkeypatch.setattr(last_run, "_FORCE_SECONDS", 1)
    detach(AWKWARD % 2, "--cluster=direct")
    wait_until(lambda: Path("stuck").exists() and driver_of().children())
    driver, left = driver_of(), driver_of().children(recursive=True)
    assert command("cancel", "case.zarr").exit_code == 0
    assert status_of()["state"] == "cancelled"
    assert_all_end([driver])
    for process in filter(psutil.Process.is_running, left):
        process.kill()


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(watchdog, "_ASK_SECONDS", 0.1)
    monkeypatch.setattr(watchdog, "_IDLE_SECONDS", 1)
    with Client(
        processes=False,
        threads_per_worker=1,
        dashboard_address="127.0.0.1:0",
        host="127.0.0.1",
        protocol="tcp",
    ) as own:
        yield own


def test_tasks_that_the_scheduler_strands_are_handed_in_again(client, monkeypatch):
    def stranding(*arguments, **options):
        return Client.map(client, *arguments, **options, workers=["a worker that has died"])

    monkeypatch.setattr(client, "map", stranding)
    assert_as_direct(QUBIT, gpuflow.sweep(write(QUBIT), client=client, backend="numpy"))


def test_a_scheduler_that_keeps_them_waiting_ends_the_run(client, monkeypatch):
    def stranded(self, attempt, preferred):
        self._follow(client.submit(int, key=f"never {attempt.number}", workers=["dead"]), attempt)

    monkeypatch.setattr(window.TasksInFlight, "retry", stranded)
    monkeypatch.setattr(
        client, "map", lambda *x, **y: Client.map(client, *x, **y, workers=["dead"])
    )
    with pytest.raises(gpuflow.RunError, match="leaves the tasks waiting"):
        gpuflow.sweep(write(QUBIT), client=client, backend="numpy")


def pacer_on_a_clock(monkeypatch, threads):
    clock = [0.0]
    monkeypatch.setattr(pace.time, "monotonic", lambda: clock[0])
    document = Document.read(write(LONG))
    return Pacer(registry.build(registry.settings_of(document), document), threads), clock


@pytest.mark.parametrize("threads", [1, 8])
def test_the_time_left_is_not_judged_by_a_slow_start(monkeypatch, threads):
    """Each thread needs 30 s for its first 100 points, and 1 s for each further 100."""
    (pacer, clock), computed, rates = pacer_on_a_clock(monkeypatch, threads), 0, []
    for clock[0] in (second + k / 100 for second in range(30, 40) for k in range(threads)):
        pacer.advanced(computed := computed + 100, computed)
        rates.append(pacer.pace([]).rate)
    assert not any(rates[: 2 * threads])
    assert rates[-1] == pytest.approx(100 * threads)
    assert all(x > 60 * threads for x in filter(None, rates))


def test_the_status_has_the_time_left_once_the_start_is_over(monkeypatch):
    monkeypatch.setattr(pace, "_LEAST_TIMED_SECONDS", 0)
    monkeypatch.setattr(pace, "_LEAST_SILENCE_SECONDS", 600)
    monkeypatch.setattr(pace, "_LEAST_SLOW_SECONDS", 600)
    monkeypatch.setattr("gpuflow.engine.plan._TASK_CHUNKS", 1)
    seen, advanced = [], Reporter.advanced

    def look(listener, done, found):
        if found.rate and done < 35 and not seen:
            wait_until(lambda: status_of()["rate"])
            seen.append(status_of())
        advanced(listener, done, found)

    monkeypatch.setattr(Reporter, "advanced", look)
    gpuflow.sweep(write(QUBIT), cluster="direct", backend="numpy")
    assert seen[0]["seconds_left"] == seen[0]["missing"] / seen[0]["rate"]


def test_no_time_left_is_given_once_nothing_moves(monkeypatch):
    pacer, clock = pacer_on_a_clock(monkeypatch, threads=2)
    for clock[0] in (1, 2, 3, 4):
        pacer.advanced(10 * clock[0], 10 * clock[0])
    assert pacer.pace([Activity(5, 1, 3)]) == (10, None)
    assert pacer.pace([Activity(0, 100, 30)]) == (10, None)
    assert pacer.pace([Activity(1, 1, 30)]) == (None, "bias = -1, A = 1 has been running for 30 s")
    clock[0] = 24
    assert pacer.pace([]) == (None, "nothing has finished for 20 s")


SLOW_TO_END = """
import os, threading, time
from distributed import LocalCluster

cluster = LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
dropped = threading.Event()
cluster.scheduler.handlers["{dropped}"] = lambda comm, **_: (comm.abort(), dropped.set())
print(cluster.scheduler_address, flush=True)
dropped.wait(60)
time.sleep(0.5)
print("no job can start", flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("dropped", ["identity", "ncores"])
def test_a_cluster_gives_its_cause_though_its_sockets_close_before_it_ends(dropped, monkeypatch):
    write(SLOW_TO_END.format(dropped=dropped), "slow_to_end.py")
    monkeypatch.syspath_prepend(".")
    monkeypatch.setattr(own_cluster, "cluster_host", ModuleType("slow_to_end"))
    with pytest.raises(gpuflow.RunError, match="the cluster has stopped: no job can start"):
        gpuflow.sweep(write(QUBIT), cluster="cpu", quiet=True)

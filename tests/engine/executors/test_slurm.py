"""Sweeps through a real Slurm of two nodes, which these tests start on loopback."""

import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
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
    assert_as_direct,
    command,
    free_port,
    line_starting,
    start,
    status_of,
    sweep,
    wait_until,
    with_fault,
    with_tls,
    write,
    written,
)

import gpuflow
from gpuflow.engine.executors.slurm import commands as slurm_commands
from gpuflow.engine.executors.slurm.jobs import WorkerJobs

driver_script = pytest.importorskip("gpuflow.engine.executors.slurm.scripts").driver_script
HOLD_WORKERS = '[[ $SLURM_JOB_NAME == *driver ]] || until [ -e "may start" ]; do sleep 0.1; done'
ON_SLURM = "cluster: {kind: slurm, queue: main, cores: 1, memory: 1GB, walltime: '10:00'}\n"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=1
GresTypes=gpu
NodeName=one NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=8000 Gres=gpu:2
NodeName=two NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes=one,two Default=YES State=UP
PartitionName=short Nodes=one,two MaxTime=5 State=UP
"""


def slurm_says(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=60).stdout.split()


def jobs(*options):
    return slurm_says("squeue", "--noheader", "--format=%A", *options)


def assert_all_on_loopback(processes):
    family = [psutil.Process(x.pid) for x in processes]
    family += [child for parent in family for child in parent.children(recursive=True)]
    family += [x for x in psutil.process_iter(["cwd"]) if x.info["cwd"] == os.getcwd()]
    listening = set()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    assert listening == {"127.0.0.1"}


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    programs = {x: shutil.which(x, path=path) for x in ("munged", "slurmctld", "slurmd", "sbatch")}
    if absent := [name for name, found in programs.items() if not found]:
        pytest.skip(f"{', '.join(absent)} is not installed")
    if socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
        pytest.skip("Slurm listens at this machine's name, which is not 127.0.0.1")
    folder = tmp_path_factory.mktemp("slurm")
    names = {"user": getpass.getuser(), "host": "localhost", "ports": [free_port() for _ in "abc"]}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, **names))
    # Any device files do for GPUs, since nothing opens them.
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    for name in ("state", "spool-one", "spool-two"):
        (folder / name).mkdir()
    munge = [f"--{x}-file={folder}/munge.{x}" for x in ("key", "pid", "seed")]
    commands = [
        [programs["munged"], "--foreground", "--force", f"--socket={folder}/munge.socket", *munge],
        [programs["slurmctld"], "-D"],
        *([programs["slurmd"], "-D", "-N", node] for node in ("one", "two")),
    ]
    daemons = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        try:
            for arguments in commands:
                daemons.append(subprocess.Popen(arguments))
                wait_until((folder / "munge.socket").exists, seconds=20)
            wait_until(
                lambda: slurm_says("sinfo", "--noheader", "--format=%t") == ["idle"], seconds=30
            )
            yield daemons
            wait_until(lambda: not jobs(), seconds=30)
        finally:
            for daemon in daemons:
                daemon.kill()
                daemon.wait()


@pytest.mark.slow
def test_a_detached_sweep_outlives_its_shell_its_workers_and_its_driver(slurm):
    sweep(QUBIT)  # --overwrite must replace this once, and not again when the driver is requeued
    text = LONG + "track: A\n" + ON_SLURM
    environment = os.environ | with_fault("is slow until told")
    environment["DASK_JOBQUEUE__SLURM__JOB_SCRIPT_PROLOGUE"] = repr([HOLD_WORKERS])
    program = [sys.executable, "-m", "gpuflow", "sweep", write(text), "--detach", "--overwrite"]
    with subprocess.Popen(
        ["sh", "-c", '"$@"; echo "status $?"; exec sleep 60', "sh", *program, *ANY_PORT],
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        line_starting(shell, "Plan")
        driver = line_starting(shell, "Job")
        assert line_starting(shell, "status") == "0"
        os.killpg(shell.pid, signal.SIGKILL)
    write("it was checked and saved, so this edit changes nothing")
    assert [status_of()[key] for key in ("running", "job", "done")] == [True, driver, 0]

    def cancel_the_worker():
        wait_until(lambda: set(jobs("--states=RUNNING")) - {driver})
        (worker,) = set(jobs("--states=RUNNING")) - {driver}
        slurm_says("scancel", worker)
        wait_until(lambda: worker not in jobs())
        return worker

    unconnected = cancel_the_worker()
    Path("may start").touch()
    wait_until(lambda: status_of()["done"])
    assert_all_on_loopback(slurm)
    connected, before = cancel_the_worker(), written()
    wait_until(lambda: written() > before)
    slurm_says("scontrol", "requeue", driver)
    wait_until(lambda: status_of()["state"] == "queued")
    kept = status_of()["done"]
    assert "is in Slurm's queue" in sweep(text).output
    Path("told").touch()
    wait_until(lambda: status_of()["state"] != "queued" or not release(driver))
    watched = command("status", "case.zarr", "--watch")
    log = Path("case.zarr.log").read_text()
    assert watched.exit_code == 0, log
    wanted = [
        f"Job {unconnected} has ended before a worker connected",
        f"job {connected}, 1 of 1) is lost",
        "The worker at tls://127.0.0.1",
        "Slurm has requeued the driver",
        f"{kept} points kept from before",
    ]
    assert [x for x in wanted if x not in log] == [], log
    wait_until(lambda: not jobs(), seconds=30)
    assert list(Path().glob(".gpuflow-*")) == []
    assert_as_direct(text, xr.open_zarr("case.zarr"))


def release(job):
    """Slurm makes a requeued job wait."""
    slurm_says("scontrol", "update", f"job={job}", "StartTime=now")
    time.sleep(0.2)
    return True


@pytest.mark.slow
def test_an_allocation_uses_each_gpu_of_both_nodes(slurm):
    plugin = """
import os, time, gpuflow
@gpuflow.workload(outputs={"node": (), "gpu": (), "trim": ()}, batched=False)
def where(x):
    time.sleep(0.05)
    node, gpu = os.environ["SLURMD_NODENAME"], os.environ["CUDA_VISIBLE_DEVICES"]
    trim = int(os.environ.get("MALLOC_TRIM_THRESHOLD_", 0))
    return {"node": int(node == "two"), "gpu": int(gpu[0]), "trim": trim}
"""
    write("workflow: where\nsweep: {x: range(64)}\nchunks: {x: 1}\ncluster: allocation\n")
    sweeping = [sys.executable, "-m", "gpuflow", "sweep", "case.yaml", "-v", *ANY_PORT]
    script = shlex.join([*sweeping, "--plugin", write(plugin, "where.py")])
    asked = ["--nodes=2", "--gres=gpu:2", "--ntasks-per-node=2", "--output=said"]
    (job,) = slurm_says("sbatch", "--parsable", *asked, "--wrap", script)
    wait_until(lambda: written() or job not in jobs())
    assert_all_on_loopback(slurm)
    wait_until(lambda: job not in jobs())
    said = Path("said").read_text()
    assert ("Slurm allocation, 4 workers" in said, "at tls://" in said) == (True, True), said
    result = xr.load_dataset("case.zarr", engine="zarr")
    assert set(zip(result.node.values, result.gpu.values, strict=True)) == {*np.ndindex(2, 2)}
    assert (result.trim == 2**28).all()


@pytest.mark.slow
def test_a_killed_driver_takes_its_jobs_with_it(slurm, monkeypatch):
    with_tls(monkeypatch)
    environment = os.environ | with_fault("waits for a second worker")
    options = ("--set", "cluster.gpus=2", *ANY_PORT, "-v")
    with start("sweep", write(LONG + ON_SLURM), *options, env=environment) as process:
        joined = [line_starting(process, "The worker at tls://127.0.0.1") for _ in range(2)]
        assert "gpu:2" in slurm_says("squeue", "--noheader", "--format=%b")[0]
        assert_all_on_loopback([*slurm, process])
        process.send_signal(signal.SIGKILL)
    assert sorted(line[-18:-12] for line in joined) == ["1 of 2", "2 of 2"]
    wait_until(lambda: not jobs(), seconds=30)


@pytest.mark.slow
def test_what_slurm_would_refuse_is_not_submitted(slurm):
    for change in ("queue=absent", "gpus=3", "driver_queue=absent"):
        result = command("sweep", write(QUBIT + ON_SLURM), "--detach", "--set", f"cluster.{change}")
        assert (result.exit_code, "Slurm refuses" in result.output) == (2, True), result.output
        assert (jobs(), os.listdir()) == ([], ["case.yaml"])


@pytest.mark.slow
def test_a_queued_run_is_cancelled(slurm):
    with dask.config.set({"jobqueue.slurm.job-extra-directives": ["--hold"]}):
        job = gpuflow.submit(write(QUBIT + ON_SLURM), quiet=True)
    assert (job.status()["state"], [job.status()["job"]]) == ("queued", jobs())
    assert "is held (JobHeldUser)" in job.status()["holdup"]
    job.cancel()
    assert (job.status()["state"], jobs(), list(Path().glob(".gpuflow-*"))) == ("cancelled", [], [])


@pytest.mark.slow
def test_neither_variables_nor_a_directive_change_or_hide_the_jobs(slurm):
    environment = os.environ | with_fault("is slow until told")
    environment |= dict.fromkeys(
        ["SBATCH_PARTITION", "SQUEUE_PARTITION", "SCANCEL_PARTITION"], "short"
    )
    environment |= {"SBATCH_JOB_NAME": "mine", "SBATCH_WAIT": "1"}
    environment["DASK_JOBQUEUE__SLURM__JOB_EXTRA_DIRECTIVES"] = repr(["--job-name=also-mine"])
    options = "--workers=2", "--backend=numpy", "-v", *ANY_PORT
    with start("sweep", write(LONG + ON_SLURM), *options, env=environment) as process:
        wait_until(lambda: written() > 5)
        assert slurm_says("squeue", "--noheader", "--format=%P") == ["main"] * 2
        Path("told").touch()
        said = process.stdout.read()
    assert (process.returncode, said.count("is submitted")) == (0, 2), said
    wait_until(lambda: not jobs(), seconds=30)


@pytest.mark.slow
def test_jobs_that_can_never_start_end_the_run_with_the_cause(slurm):
    too_long = "--set", "cluster.queue=short", *ANY_PORT
    result = command("sweep", write(QUBIT + ON_SLURM), *too_long)
    assert (result.exit_code, "never start as it is (Partition" in result.output) == (1, True), (
        result.output
    )
    job = gpuflow.submit("case.yaml", set={"cluster.queue": "short"}, quiet=True)
    with pytest.raises(gpuflow.RunError, match=r"can never start .*Partition"):
        job.result()
    job.cancel()
    wait_until(lambda: not jobs(), seconds=30)


@pytest.mark.slow
def test_held_workers_are_named_and_may_be_released(slurm):
    environment = os.environ | {"DASK_JOBQUEUE__SLURM__JOB_EXTRA_DIRECTIVES": repr(["--hold"])}
    with start(
        "sweep", write(QUBIT + ON_SLURM), "--backend=numpy", *ANY_PORT, env=environment
    ) as process:
        assert "is held (JobHeldUser)" in line_starting(process, "Warning")
        wait_until(lambda: "is held" in (status_of()["holdup"] or ""))
        slurm_says("scontrol", "release", *jobs())
        said = process.stdout.read()
    assert process.returncode == 0, said


@pytest.mark.slow
def test_a_run_waits_for_nodes_that_are_drained(slurm):
    slurm_says("scontrol", "update", "nodename=one,two", "state=drain", "reason=upkeep")
    try:
        job = gpuflow.submit(
            write(QUBIT + ON_SLURM), backend="numpy", dashboard="127.0.0.1:0", quiet=True
        )
        wait_until(lambda: "DRAINED" in (job.status()["holdup"] or ""), seconds=30)
    finally:
        slurm_says("scontrol", "update", "nodename=one,two", "state=resume")
    assert (job.result().status == 1).all()


@pytest.mark.slow
def test_an_allocation_uses_each_component_of_a_heterogeneous_job(slurm):
    sweeping = [sys.executable, "-m", "gpuflow", "sweep", write(QUBIT), "--cluster=allocation"]
    script = f"#!/bin/sh\n{shlex.join([*sweeping, '--backend=numpy', *ANY_PORT])}\n"
    components = "--output=said", "-w", "one", "-c", "1", ":", "-w", "two", "-c", "2"
    slurm_says("sbatch", *components, write(script, "job.sh"))
    wait_until(lambda: Path("said").exists() and not jobs())
    said = Path("said").read_text()
    assert ("Slurm allocation, 3 workers" in said, "all good" in said) == (True, True), said


class PretendSlurm:
    """Stands in for Slurm's commands, and for the scheduler."""

    address, has_workers, arrivals = "tcp://127.0.0.1:1", False, 0

    def __init__(self, monkeypatch):
        self.connected_jobs, self.bad_nodes, self.told = set(), set(), []
        self.queue, self.scripts, self.refusals, self.ending = set(), [], [], "FAILED"
        self.tell, self.reason = lambda text, topic=None: self.told.append(text), "Priority"
        monkeypatch.setattr(slurm_commands, "_run", self.run)
        self.jobs = WorkerJobs(self, {"name": "gpuflow-0", "has_gpu": True}, None, 1)

    def run(self, program, *arguments, environment=None):
        if program == "sbatch":
            if self.refusals:
                raise slurm_commands.SlurmError(self.refusals.pop(0))
            self.scripts.append(Path(arguments[-1]).read_text())
            self.queue.add(job := str(len(self.scripts)))
            return f"Maintenance on 3 May\nSubmitted batch job {job}\n"
        if "--Format=State" in arguments:
            return self.ending
        listed = "\n".join(f"{job}|{self.reason}|renamed by the site" for job in self.queue)
        return listed if "--all" in arguments else ""  # the partition is hidden

    def end_jobs(self, times):
        for _ in range(times):
            self.jobs.keep_up()
            self.queue.clear()


def test_jobs_are_replaced_until_three_in_a_row_fail_to_connect(monkeypatch):
    slurm = PretendSlurm(monkeypatch)
    slurm.refusals = ["Socket timed out on send/recv operation"] * 2
    for _ in range(5):
        slurm.jobs.keep_up()
    assert len(slurm.scripts) == 1
    slurm.connected_jobs, slurm.arrivals, slurm.bad_nodes = {"1"}, 1, {"n7"}
    slurm.ending = "PREEMPTED"
    slurm.end_jobs(6)
    slurm.ending = "FAILED"
    with pytest.raises(RuntimeError, match=r"3 Slurm jobs ended without a worker .* job 8,"):
        slurm.end_jobs(3)
    assert (len(slurm.scripts), "--exclude=n7" in slurm.scripts[-1]) == (8, True)


def test_held_jobs_end_the_run_after_a_while(monkeypatch):
    slurm = PretendSlurm(monkeypatch)
    slurm.reason = "JobHeldAdmin"
    slurm.jobs.keep_up()
    slurm.jobs.keep_up()
    assert "job 1 is held (JobHeldAdmin)" in slurm.told[-1]
    monkeypatch.setattr("gpuflow.engine.executors.slurm.jobs._REFUSED_SECONDS", 0)
    with pytest.raises(RuntimeError, match="is held"):
        slurm.jobs.keep_up()


def test_a_bad_request_ends_the_run_at_once(monkeypatch):
    slurm = PretendSlurm(monkeypatch)
    slurm.refusals = ["sbatch: error: invalid partition specified: absent"]
    with pytest.raises(RuntimeError, match="invalid partition"):
        slurm.jobs.keep_up()


@pytest.mark.slow
def test_a_run_that_slurm_refuses_says_why(slurm):
    result = command("sweep", write(QUBIT + ON_SLURM), "--set", "cluster.queue=absent", *ANY_PORT)
    assert (result.exit_code, "invalid partition" in result.output) == (1, True)
    assert os.listdir() == ["case.yaml"]


@pytest.mark.parametrize(
    ("memory", "asked"), [("32G", "32G"), ("32GiB", "32G"), ("32GB", "30G"), ("512M", "512M")]
)
def test_memory(memory, asked):
    write(QUBIT + f"cluster: {{kind: slurm, memory: {memory}}}\n")
    assert f"--mem={asked}\n" in command("sweep", "case.yaml", "--dry-run").output


def test_a_path_stays_text_in_the_driver_s_script():
    log = str(Path("a\n#SBATCH $(touch x) '%j.log").resolve())
    script = driver_script({"name": "gpuflow-0"}, ["-c", "print('ran')"], log)
    subprocess.run(["bash", write(script, "job.sh")], check=True)
    assert (Path(log).read_text(), Path("x").exists()) == ("ran\n", False)


def test_a_dry_run_prints_the_job_script():
    keys = "kind: slurm, account: a1, gpu_type: h100, cores: 8, constraint: ib|eth, interface: ib0"
    write(QUBIT + f"cluster: {{{keys}}}\n")
    script = command("sweep", "case.yaml", "--dry-run", "--cluster", "slurm").output
    wanted = [
        "-A a1",
        "--gres=gpu:h100:1",
        "--cpus-per-task=8",
        "--constraint=ib|eth",
        "--nthreads 2 ",
        "--interface ib0",
    ]
    assert [part for part in wanted if part not in script] == []
    on_cpus = command(
        "sweep", write(QUBIT), "--dry-run", "--cluster=slurm", "--backend=numpy"
    ).output
    assert ("--gres" in on_cpus, "set cluster.interface" in on_cpus) == (False, True)


@pytest.mark.parametrize(
    "key", ["queue", "account", "qos", "constraint", "walltime", "memory", "interface"]
)
@pytest.mark.parametrize(
    "text", ['"a\\ntouch x"', '"1\\n"', '"$(touch x)"', '"a --wrap=b"', '"-x"']
)
def test_no_text_can_become_a_command(key, text):
    result = command(
        "sweep", write(QUBIT + f"cluster: {{kind: slurm, {key}: {text}}}\n"), "--dry-run"
    )
    assert (f"cluster.{key}: must be like" in result.output, result.exit_code) == (True, 2)

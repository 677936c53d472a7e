"""Sweeps through a real single-node Slurm, which these tests start on loopback."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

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
    start,
    wait_until,
    with_fault,
    with_tls,
    write,
)

pytest.importorskip("dask_jobqueue", reason="the slurm extra is missing")
ON_SLURM = "cluster: {kind: slurm, queue: main, cores: 1, memory: 1GB, walltime: '10:00'}\n"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=1
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes=localhost Default=YES State=UP
"""


def slurm_says(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=60).stdout.split()


def jobs():
    return slurm_says("squeue", "--noheader", "--format=%A")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    programs = {x: shutil.which(x, path=path) for x in ("munged", "slurmctld", "slurmd", "sbatch")}
    if absent := [name for name, found in programs.items() if not found]:
        pytest.skip(f"{', '.join(absent)} is not installed")
    if socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
        pytest.skip("Slurm listens at this machine's name, which is not 127.0.0.1")
    folder = tmp_path_factory.mktemp("slurm")
    names = {"user": getpass.getuser(), "host": "localhost", "ports": (free_port(), free_port())}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, **names))
    # Any device files do for GPUs, since nothing opens them.
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    for name in ("state", "spool"):
        (folder / name).mkdir()
    munge = [f"--{x}-file={folder}/munge.{x}" for x in ("key", "pid", "seed")]
    commands = [
        [programs["munged"], "--foreground", "--force", f"--socket={folder}/munge.socket", *munge],
        [programs["slurmctld"], "-D"],
        [programs["slurmd"], "-D", "-N", "localhost"],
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
def test_a_sweep_outlives_a_job_that_is_pre_empted(slurm, monkeypatch):
    pytest.importorskip("cryptography")
    with_tls(monkeypatch)
    environment = os.environ | with_fault("waits for a second worker")
    with start("sweep", write(QUBIT + ON_SLURM), *ANY_PORT, env=environment) as process:
        wait_until(lambda: Path("waiting").exists() or process.poll() is not None)
        (first,) = jobs()
        assert "gpu:1" in slurm_says("squeue", "--noheader", "--format=%b")[0]
        ours = [*slurm, *psutil.Process(process.pid).children(recursive=True)]
        ours = [
            p for x in ours for p in (psutil.Process(x.pid), *psutil.Process(x.pid).children(True))
        ]
        listening = {c.laddr.ip for x in ours for c in x.net_connections() if c.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
        slurm_says("scancel", first)
        wait_until(lambda: first not in jobs())
        Path("second").touch()
        said = process.stdout.read()
    assert (process.returncode, "Slurm jobs, 1 worker" in said) == (0, True), said
    wait_until(lambda: not jobs(), seconds=30)
    assert_as_direct(QUBIT, xr.open_zarr("case.zarr"))


@pytest.mark.slow
def test_a_killed_driver_takes_its_jobs_with_it(slurm):
    with start("sweep", write(LONG + ON_SLURM), "--workers", "3", *ANY_PORT) as process:
        wait_until(lambda: len(jobs()) == 3)
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: not jobs(), seconds=30)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--set", "cluster.queue=absent"], "invalid partition"),
        ([], "ended without a worker reaching"),
    ],
)
def test_jobs_that_fail_end_the_run(slurm, options, cause):
    environment = os.environ | {"DASK_JOBQUEUE__SLURM__JOB_SCRIPT_PROLOGUE": "['exit 1']"}
    with start("sweep", write(QUBIT + ON_SLURM), *options, *ANY_PORT, env=environment) as process:
        said = process.stdout.read()
    assert (process.returncode, cause in said) == (1, True), said


def test_a_dry_run_prints_the_job_script():
    keys = "kind: slurm, account: a1, gpu_type: h100, cores: 8, constraint: ib|eth, interface: ib0"
    write(QUBIT + f"cluster: {{{keys}}}\n")
    script = command("sweep", "case.yaml", "--dry-run", "--cluster", "slurm").output
    wanted = [
        "-A a1",
        "--gres=gpu:h100:1",
        "--cpus-per-task=8",
        "--constraint=ib|eth",
        "--nthreads 1 ",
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

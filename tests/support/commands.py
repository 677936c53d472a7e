"""Running the command, in this process or as a real one."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import xarray as xr
from click.testing import CliRunner

from gpuflow.cli.main import main
from gpuflow.engine.store import lease
from gpuflow.engine.store.chunks import written_chunks
from gpuflow.engine.store.location import Location

QUBIT = """\
workflow: floquet
parameters: {omega: 1.5, gap: 0.3}
sweep:
  bias: {start: -1, stop: 1, num: 7}
  A: {start: 0, stop: 4, num: 5}
chunks: {bias: 3, A: 2}
hamiltonian: gap*sx + (bias + A*cos(omega*t))*sz
"""
LONG = QUBIT.replace("num: 7", "num: 120").replace("{bias: 3, A: 2}", "{bias: 1}")
FAULTS = str(Path(__file__).with_name("scripted_faults.py"))
ANY_PORT = ("--dashboard", "127.0.0.1:0")


def write(text, name="case.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def command(*arguments):
    return CliRunner().invoke(main, list(arguments), catch_exceptions=False)


def sweep(text, *options):
    return command("sweep", write(text), "--cluster", "direct", "--backend", "numpy", *options)


@contextmanager
def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen([sys.executable, "-m", "gpuflow", *arguments], **pipes, **options)
    with process:
        try:
            yield process
            process.wait(60)
        finally:
            process.kill()


def line_starting(process, label):
    seen = []
    for line in process.stdout:
        seen.append(line)
        if line.startswith(label):
            return line.removeprefix(label).strip()
    raise AssertionError(f"no line starts with {label}: {''.join(seen)}")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def files_of(store):
    return {str(p): p.read_bytes() for p in Path(store).rglob("*") if p.is_file()}


def as_revision(revision, store="case.zarr"):
    """What an earlier release would have recorded, given that the numbers are the same."""
    Path(store, "status/gpuflow.json").unlink()
    root = json.loads(Path(store, "zarr.json").read_text())
    own = json.loads(root["attributes"]["gpuflow"]) | {"revision": revision}
    root["attributes"]["gpuflow"] = json.dumps(own)
    Path(store, "zarr.json").write_text(json.dumps(root))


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


def with_fault(fault):
    """The environment in which Dask workers meet that fault of `scripted_faults.py`."""
    preload = {"DASK_DISTRIBUTED__WORKER__PRELOAD": json.dumps([FAULTS])}
    return preload | {"FAULT": fault, "FAULT_FOLDER": os.getcwd()}


@contextmanager
def dask_cluster():
    """Yields a scheduler's address, and a function that starts a worker in another folder."""
    processes = []

    def run(module, *arguments, environment=()):
        Path("elsewhere").mkdir(exist_ok=True)
        loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        options = {
            "cwd": "elsewhere",
            "env": os.environ | dict(environment),
            "start_new_session": True,
        }
        processes.append(
            subprocess.Popen([sys.executable, "-m", *module, *arguments, *loopback], **options)
        )
        return processes[-1]

    def add_worker(kind="cpu", *arguments, **environment):
        """A worker of the kind "nannied" or "cuda" is replaced if its process ends."""
        options = ["--nthreads", "1", *arguments]
        if "FAULT" in environment:  # as an option, since dask-cuda ignores the configured one
            options += ["--preload", FAULTS]
            environment["FAULT_FOLDER"] = os.getcwd()
        module = {
            "cpu": ["worker", "--no-nanny"],
            "nannied": ["worker"],
            "cuda": ["cuda", "worker"],
        }
        return run(["dask", *module[kind]], address, *options, environment=environment)

    try:
        file = Path("scheduler.json").resolve()
        add_worker.scheduler = run(["dask", "scheduler"], "--port", "0", "--scheduler-file", file)
        wait_until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        address = json.loads(file.read_text())["address"]
        yield address, add_worker
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def with_tls(monkeypatch):
    """A new self-signed certificate, in Dask's configuration for the processes started from now."""
    from distributed import Security

    security = Security.temporary()
    key, certificate = (Path(name).resolve() for name in ("tls key.pem", "tls certificate.pem"))
    key.write_text(security.tls_client_key)
    certificate.write_text(security.tls_client_cert)
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION", "True")
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TLS__CA_FILE", str(certificate))
    for role in ("CLIENT", "SCHEDULER", "WORKER"):
        monkeypatch.setenv(f"DASK_DISTRIBUTED__COMM__TLS__{role}__KEY", str(key))
        monkeypatch.setenv(f"DASK_DISTRIBUTED__COMM__TLS__{role}__CERT", str(certificate))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def status_of(store="case.zarr"):
    return json.loads(command("status", store, "--json").output)


def driver_of(store="case.zarr"):
    """The process of the run that holds it."""
    return psutil.Process(lease.holder(Location(str(Path(store).resolve())))["pid"])


def written(store="case.zarr"):
    return written_chunks(Location(str(Path(store).resolve())))

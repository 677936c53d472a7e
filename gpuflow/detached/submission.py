"""Starting a run in a process of its own, or as a Slurm job, once it has been checked."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple

from gpuflow.detached import files
from gpuflow.engine import run
from gpuflow.engine.executors.own_cluster import child_environment
from gpuflow.engine.executors.placement import Placement
from gpuflow.engine.executors.security import settings_of
from gpuflow.engine.executors.slurm import commands
from gpuflow.engine.heartbeat import first_note
from gpuflow.engine.request import Detached, Request
from gpuflow.engine.store import lease
from gpuflow.engine.store.run_note import RunState, read_note
from gpuflow.errors import RunError, WorkflowError
from gpuflow.launch import reporter_for, requested
from gpuflow.options import Options
from gpuflow.report.progress import Reporter

_DRIVER = ("-P", "-u", "-m", f"{__package__}.driver")


class Submitted(NamedTuple):
    url: str
    name: str | None = None  # None after a dry run


def submit(workflow: str | os.PathLike[str] | Mapping[str, Any], options: Options) -> Submitted:
    with requested(workflow, options) as request, closing(reporter_for(options)) as reporter:
        if (url := request.url) is None:
            raise WorkflowError("a run that is submitted needs a store to write", ("output",))
        if request.keep_open:
            cause = (
                "a detached run has no terminal to end it; --report saves what the dashboard shows"
            )
            raise WorkflowError(cause, ("--keep-open",))
        if (trial := request.workload.trial) and trial.why_not_sent:
            raise WorkflowError(trial.why_not_sent, ("workflow",))
        log, name = files.log_path(url), run.name_for(lease.new_name())
        _require_writable(log)
        placement = _without_client(request.placement).on_slurm_with(is_placed_by_slurm=True)
        request = replace(request, placement=placement, detached=Detached(name, str(log)))
        if request.dry_run:
            run.run(request, reporter)
            return Submitted(url)
        if placement.kind == "slurm":
            reporter.line("Job", _submit_job(request, log, reporter))
        else:
            _start_process(request, log, reporter)
        reporter.detached(url, str(log))
        return Submitted(url, name)


def _without_client(placement: Placement) -> Placement:
    client = placement.scheduler
    if client is None or isinstance(client, str):
        return placement
    address = client.scheduler_info()["address"]
    if address.startswith("inproc://"):
        cause = "another process cannot reach a cluster made with processes=False"
        raise WorkflowError(cause, ("client",))
    return placement._replace(scheduler=address, tls=settings_of(client.security))


def _require_writable(log: Path) -> None:
    """It is not touched, since it may be that of another run, which will have this one refused."""
    nearest = next(path for path in (log, *log.parents) if path.exists())
    if nearest.is_dir() == (nearest == log) or not os.access(nearest, os.W_OK):
        raise WorkflowError(f"the log {log} cannot be written", ("output",))


def _start_process(request: Request, log: Path, reporter: Reporter) -> None:
    """The driver checks the run itself, and is heard here until it begins or waits for workers.

    Only then does it take its output to the log.
    """
    contents = files.packed(request)
    ours, theirs = Pipe()
    with tempfile.TemporaryFile("a+b") as file, ours:
        with theirs:
            driver = subprocess.Popen(
                [sys.executable, *_DRIVER, str(theirs.fileno()), str(log)],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                pass_fds=[theirs.fileno()],
                env=child_environment(),
                start_new_session=True,  # so that no hang-up or Ctrl-C reaches it
            )
        threading.Thread(target=driver.wait, daemon=True).start()  # or it would stay a zombie
        try:
            ours.send_bytes(contents)
            while (message := ours.recv())[0] != "started":
                kind, content = message
                if kind == "error":
                    driver.wait()
                    raise content
                (reporter.warn if kind == "warning" else reporter.note)(content)
        except (EOFError, ConnectionError):
            files.add_to_log(log, file.fileno())
            raise RunError(f"the run ended as it started; see {log}") from None
        except KeyboardInterrupt:
            driver.terminate()
            driver.wait()
            raise


def _submit_job(request: Request, log: Path, reporter: Reporter) -> str:
    from gpuflow.engine.executors.slurm import scripts

    request, location, _, planned = run.check(request, with_plan=True)
    assert location is not None
    assert request.detached is not None
    if planned is not None:
        reporter.planned(planned)
        reporter.close()
    detached, name = request.detached, request.detached.name
    scheduler_file = str(files.job_folder(detached) / "scheduler.json")
    placement = request.placement.on_slurm_with(name=name, scheduler_file=scheduler_file)
    # The certificate is made now, since the workers' jobs may outlast one start of the driver.
    request = replace(request, placement=placement.secured())
    settings = placement.slurm or {}
    with ExitStack() as stack:
        # What Slurm would refuse in the night is bad input now. Other failures may pass.
        with suppress(commands.SlurmError), _refusing("the workers' jobs"):
            commands.try_out(scripts.worker_script(settings, "", None), name)
        held = run.hold(location, lease.new_name(), stack)
        if (earlier := read_note(held)) is not None:  # its job may never have started
            files.remove_job_folder(detached._replace(name=earlier.name))
        try:
            arguments = [*_DRIVER, held.url, name, files.save(request, detached), str(log)]
            script = scripts.driver_script(settings, arguments, str(log))
            with _refusing("the driver's job, which has no GPU and goes to cluster.driver_queue"):
                job = commands.submit_once(script, commands.driver_name(name), child_environment())
            note = first_note(request, name, RunState.QUEUED)
            note.job = job
            note.write(held)
        except BaseException as error:
            commands.cancel(commands.driver_name(name))
            files.remove_job_folder(detached)
            if isinstance(error, OSError | commands.SlurmError):
                raise RunError(f"the run cannot be submitted: {error}") from None
            raise
    return job


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except commands.SlurmError as error:
        if error.is_lasting:
            raise WorkflowError(f"Slurm refuses {what}: {error}", ("cluster",)) from None
        raise

"""A scheduler whose workers are on Slurm, and keeping up their jobs."""

import json
import logging
import math
import threading
import time
from pathlib import Path
from typing import Any

from distributed import LocalCluster, SchedulerPlugin

from gpuflow.engine.executors.security import Tls, cluster_options
from gpuflow.engine.executors.slurm import commands, network
from gpuflow.engine.executors.slurm.node import WorkerName

EVENTS_TOPIC = "gpuflow jobs"  # sentences for the driver's log
GIVEN_UP_TOPIC = "gpuflow given up"  # the names of workers whose GPUs keep failing
HOLDUP_TOPIC = "gpuflow holdup"  # why no job starts, or None once that is over
STARTS_LOST_IN_A_ROW = 3  # for each job, without a worker ever connecting
_LOOK_SECONDS = 15.0  # between looks at Slurm's queue, when nothing has happened for a while
_REFUSED_SECONDS = 1800.0  # after which a broken sbatch, or held jobs, end a run with no other job
_NOT_ITS_FAULT = ("CANCELLED", "PREEMPTED", "NODE_FAIL")


class Scheduler(SchedulerPlugin):
    """It is a plugin of its own Dask scheduler, to hear of the workers."""

    def __init__(self, settings: dict[str, Any], tls: Tls | None, dashboard: str) -> None:
        self.connected_jobs: set[str] = set()
        self.bad_nodes: set[str] = set()
        self.arrivals, self._pause = 0, 0.0
        self._has_lost_a_worker = threading.Event()
        cluster: Any = LocalCluster(
            n_workers=0,
            dashboard_address=dashboard,
            silence_logs=logging.WARNING,
            **network.scheduler_options(settings),
            **cluster_options(tls),
        )
        self._cluster = cluster
        cluster.scheduler.add_plugin(self, name="gpuflow slurm")
        self.address: str = self._cluster.scheduler_address

    @property
    def has_workers(self) -> bool:
        return bool(self._cluster.scheduler.workers)

    def tell(self, text: str | None, topic: str = EVENTS_TOPIC) -> None:
        self._cluster.loop.add_callback(self._cluster.scheduler.log_event, topic, text)

    def wait_for_a_change(self) -> None:
        """Slurm is asked often only at the start, and after a worker is lost."""
        self._pause = min(_LOOK_SECONDS, self._pause + 0.5)
        if self._has_lost_a_worker.wait(self._pause):
            self._has_lost_a_worker.clear()
            self._pause = 0.0
            time.sleep(0.5)

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self.arrivals += 1
        if name := WorkerName.parsed(str(scheduler.workers[worker].name)):
            self.connected_jobs.add(name.job)

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        self._has_lost_a_worker.set()

    def log_event(self, topic: str, msg: Any) -> None:
        if topic == GIVEN_UP_TOPIC and (name := WorkerName.parsed(msg)):
            self.bad_nodes.add(name.node)


class WorkerJobs:
    """A job that ends is replaced. Jobs are counted in Slurm's queue, not as they are submitted,
    so those of an earlier driver count, and so does one whose `sbatch` only seemed to fail."""

    def __init__(
        self, scheduler: Scheduler, settings: dict[str, Any], tls: Tls | None, count: int
    ) -> None:
        self._scheduler, self._settings, self._tls, self._count = scheduler, settings, tls, count
        self._name, self._submitting = settings["name"], threading.Lock()
        self._submitted: set[str] = set()
        self._lost = self._arrivals = 0
        self._refused_since: float | None = None
        self._holdup: str | None = None
        self._held_since = math.inf
        self._file = Path(path) if (path := settings.get("scheduler_file")) else None
        if self._file is not None:
            self._file.write_text(json.dumps({"address": scheduler.address}))

    def keep_up(self) -> None:
        """Raises RuntimeError if the jobs are refused, can never start, or keep failing."""
        with self._submitting:
            queued = commands.queued(self._name, numbers=self._submitted)
            listed = set(self._submitted) if queued is None else {job.number for job in queued}
            for job in sorted(self._submitted - listed):
                self._ended(job)
            try:
                for _ in range(self._count - len(listed)):
                    self._submit()
            except commands.SlurmError as error:
                self._refused(error, has_jobs=bool(listed or self._submitted))
            if queued and len(queued) >= len(self._submitted):
                self._look_at_the_waiting(queued)

    def _look_at_the_waiting(self, queued: list[commands.QueuedJob]) -> None:
        """A job that cannot start matters only while no other can."""
        now, holdup = time.monotonic(), queued[0].holdup if all(x.holdup for x in queued) else None
        is_stuck = all(job.is_held or job.never_starts for job in queued)
        self._held_since = min(self._held_since, now) if is_stuck else math.inf
        if all(job.never_starts for job in queued) or now - self._held_since > _REFUSED_SECONDS:
            raise RuntimeError(holdup)
        if holdup != self._holdup:
            self._holdup = holdup
            self._scheduler.tell(holdup, HOLDUP_TOPIC)

    def _submit(self) -> None:
        from gpuflow.engine.executors.slurm.scripts import worker_script

        scheduler = self._scheduler
        bad_nodes = sorted(scheduler.bad_nodes)
        script = worker_script(self._settings, scheduler.address, self._tls, bad_nodes)
        job = commands.submit(script, self._name)
        self._submitted.add(job)
        self._refused_since = None
        scheduler.tell(f"Job {job} is submitted")

    def _refused(self, error: commands.SlurmError, has_jobs: bool) -> None:
        if self._refused_since is None:
            self._refused_since = time.monotonic()
            self._scheduler.tell(f"A job was refused, and will be tried again: {error}")
        is_too_long = time.monotonic() - self._refused_since > _REFUSED_SECONDS
        if (error.is_lasting or is_too_long) and not has_jobs:
            raise error

    def _ended(self, job: str) -> None:
        self._submitted.remove(job)
        scheduler, state = self._scheduler, commands.field_of(job, "State")
        has_connected = job in scheduler.connected_jobs
        when = "" if has_connected else " before a worker connected"
        scheduler.tell(f"Job {job} has ended{when}" + (f" ({state})" if state else ""))
        if scheduler.arrivals > self._arrivals:
            self._lost, self._arrivals = 0, scheduler.arrivals
        self._lost += not has_connected and state not in _NOT_ITS_FAULT
        if self._lost >= STARTS_LOST_IN_A_ROW * self._count and not scheduler.has_workers:
            raise RuntimeError(
                f"{self._lost} Slurm jobs ended without a worker reaching the scheduler at "
                f"{scheduler.address}; see the log of job {job}, by default slurm-{job}.out"
            )

    def end(self) -> None:
        self._submitting.acquire(timeout=_LOOK_SECONDS)
        if self._file is not None:
            self._file.unlink(missing_ok=True)
        # If a requeued driver's jobs lost their places, those on a busy cluster would never start.
        keeps_places = self._file is not None and commands.is_this_job_requeued()
        options = ["--state=RUNNING"] if keeps_places else []
        commands.cancel(self._name, *options, numbers=sorted(self._submitted))

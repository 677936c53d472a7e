"""What is asked of a run, and what it tells whoever listens."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gpuflow.engine.executors.placement import Placement
from gpuflow.engine.pace import Pace
from gpuflow.engine.plan import Plan, Worker
from gpuflow.engine.reuse import Source
from gpuflow.engine.store.memory import MemoryResult
from gpuflow.engine.tally import Tally
from gpuflow.engine.workload import Workload


class Detached(NamedTuple):
    """A run that has a process of its own, or a Slurm job."""

    name: str
    log: str
    job: str | None = None


@dataclass(frozen=True)
class Request:
    workload: Workload
    placement: Placement
    url: str | None  # None for a result in memory
    chunks: dict[str, int]
    overwrite: bool = False
    dry_run: bool = False
    keep_open: bool = False
    reuse: str | None = None  # the URL of a store to take points from
    source: Source | None = None  # what can be taken there, once that has been checked
    chunks_per_task: int | None = None  # for benchmarks, in place of the planned number
    detached: Detached | None = None
    command: str | None = None  # that resumes it, for `status` to show


class Planned(NamedTuple):
    request: Request
    plan: Plan
    workers: list[Worker]
    dashboard: str | None
    resuming: bool
    lacking_bytes: int  # that the disk is too small by
    lacking_memory: int  # that the smallest worker's memory is too small by, for a single point


class Listener(Protocol):
    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def detail(self, text: str) -> None:
        """What only a log shows: workers that come and go, and tracebacks. On any thread."""

    def waiting(self, dashboard: str | None) -> None:
        """The scheduler is up, and has no worker yet."""

    def planned(self, planned: Planned) -> None: ...

    def prepared(self) -> None:
        """The output is now a store of this run."""

    def advanced(self, done: float, pace: Pace) -> None:
        """On any thread. `done` counts what the tasks that are still running have done too."""

    def finished(self, tally: Tally, seconds: float) -> None: ...

    def hold_open(self, dashboard: str) -> None:
        """Return when the user is done with the dashboard."""


class Finished(NamedTuple):
    tally: Tally
    in_memory: MemoryResult | None
    tasks: int

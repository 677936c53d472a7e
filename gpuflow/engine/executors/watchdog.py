"""The net under every way in which a Dask cluster can leave work waiting."""

import math
import time
from collections import Counter
from typing import Any

from distributed import Client

from gpuflow.engine.executors.placement import Placement
from gpuflow.errors import ClusterLostError, RunError
from gpuflow.text import duration

_ASK_SECONDS = 2.0  # between questions to the scheduler, while nothing is heard of the tasks
_IDLE_SECONDS = 15.0  # after which idle workers are given the tasks again
_MOST_TRIES = 3
# Its own workers restart at once. Slurm's queue may take days, and its jobs have their own keeper.
_NO_WORKER_SECONDS = {"cpu": 60.0, "cuda": 120.0, "running": 900.0}


def _worker_states(dask_scheduler: Any) -> list[str]:
    return ["busy" if x.executing else x.status.name for x in dask_scheduler.workers.values()]


class Watchdog:
    def __init__(self, client: Client, placement: Placement) -> None:
        self._client, self._is_local = client, placement.is_local
        self._no_worker_seconds = _NO_WORKER_SECONDS.get(placement.kind, math.inf)
        self.moved()

    def moved(self) -> None:
        """On any thread: a task has ended, or has done some of its points."""
        self._asked = self._busy = self._staffed = time.monotonic()
        self._tries = 0

    def is_stalled(self) -> bool:
        """Whether the waiting tasks should be handed in again. Raises if that is of no use."""
        if (now := time.monotonic()) - self._asked < _ASK_SECONDS:
            return False
        self._asked, states = now, Counter(self._client.run_on_scheduler(_worker_states))
        self._staffed = now if states else self._staffed
        self._busy = now if states["busy"] or not states.total() else self._busy
        if now - self._staffed > self._no_worker_seconds:
            if self._is_local:
                raise ClusterLostError("the cluster's workers have died, and do not restart")
            raise RunError(f"the cluster has had no worker for {duration(now - self._staffed)}")
        if now - self._busy < _IDLE_SECONDS:
            return False
        self._busy, self._tries = now, self._tries + 1
        if self._tries < _MOST_TRIES:
            return True
        if states["paused"]:
            raise RunError(
                "the workers have paused at their memory limit; start them with --memory-limit 0"
            )
        raise ClusterLostError("the scheduler leaves the tasks waiting, though workers are idle")

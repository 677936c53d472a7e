"""The dashboard's URL, and making its progress bar count the whole sweep."""

from contextlib import suppress
from typing import Any

from distributed import Client, SchedulerPlugin
from distributed.utils import format_dashboard_link


def link_of(client: Client, own_address: str) -> str | None:
    """Dask takes the scheduler's host, though the dashboard may listen only on loopback."""
    port = client.scheduler_info().get("services", {}).get("dashboard")
    if port and own_address.startswith("127."):
        return str(format_dashboard_link(own_address.partition(":")[0], port))
    return client.dashboard_link or None


class WholeSweep(SchedulerPlugin):
    """The scheduler holds only a window of the tasks, and its bar would count only those.

    So the finished and the unsent ones are added to the counters of the tasks' prefix, which Dask
    only displays. They are taken out again when the run or its client ends.
    """

    def __init__(self, prefix: str, group: str, tasks: int, client: str) -> None:
        self.name = group
        self._prefix, self._tasks, self._client = prefix, tasks, client
        self._forgotten, self._added = 0, {"released": 0, "waiting": 0}

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def transition(self, key: Any, start: Any, finish: Any, *_: Any, **__: Any) -> None:
        if isinstance(key, tuple) and key[0] == self.name:
            self._forgotten += finish == "forgotten"
            with suppress(AttributeError, KeyError):  # another Dask may keep its counts otherwise
                states = self._scheduler.task_groups[self.name].states
                held = sum(states.values()) - states["forgotten"]
                self._show(released=self._forgotten, waiting=self._tasks - self._forgotten - held)

    def _show(self, **counts: int) -> None:
        for state, count in counts.items():
            self._scheduler.task_prefixes[self._prefix].states[state] += count - self._added[state]
            self._added[state] = count

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            self.end()

    def end(self) -> None:
        with suppress(AttributeError, KeyError):
            self._show(released=0, waiting=0)
        self._scheduler.remove_plugin(self.name)


def end_display(name: str, dask_scheduler: Any) -> None:
    dask_scheduler.plugins[name].end()

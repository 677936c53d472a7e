"""Which workers a scheduler has, as they arrive and leave, and what its jobs do."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from distributed import Client, SchedulerPlugin

from gpuflow.engine.executors.base import Observer
from gpuflow.engine.executors.slurm.jobs import EVENTS_TOPIC, GIVEN_UP_TOPIC, HOLDUP_TOPIC


class Member(NamedTuple):
    name: str
    slot: str  # its place in the cluster: its nanny's address, which outlasts the worker's process


class _Announcer(SchedulerPlugin):
    """On the scheduler. It serves one client, and leaves with it."""

    def __init__(self, client: str) -> None:
        self.name, self._client = f"gpuflow roster {client}", client

    async def start(self, scheduler: Any) -> None:
        for address in scheduler.workers:
            self.add_worker(scheduler, address)

    def add_worker(self, scheduler: Any, worker: str) -> None:
        state = scheduler.workers[worker]
        scheduler.log_event(self.name, [worker, str(state.name), state.nanny or worker])

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        scheduler.log_event(self.name, [worker])

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            scheduler.remove_plugin(self.name)


class Roster:
    """In the driver. The client's own thread keeps it up to date."""

    def __init__(self, client: Client, observer: Observer) -> None:
        self._client, self._tell, self._lock = client, observer.detail, threading.Lock()
        self._held_up = observer.held_up
        self._members: dict[str, Member] = {}
        self._told: set[tuple[float, str]] = set()
        self._closed: set[str] = set()
        self.most_at_once = 0
        self._plugin = _Announcer(client.id)

    def follow_jobs(self) -> None:
        """The first were submitted before the client was there to hear of it."""
        self._subscribe(EVENTS_TOPIC, self._job_event)
        for event in self._client.get_events(EVENTS_TOPIC):
            self._job_event(event)
        self._subscribe(HOLDUP_TOPIC, lambda event: self._held_up(event[1]))
        for _, cause in self._client.get_events(HOLDUP_TOPIC)[-1:]:
            self._held_up(cause)

    def follow_workers(self) -> None:
        self._subscribe(self._plugin.name, self._worker_event)
        self._client.register_plugin(self._plugin)

    def _subscribe(self, topic: str, handler: Callable[[Sequence[Any]], None]) -> None:
        """The client's own request travels in a stream, which the next call could overtake."""
        self._client.subscribe_topic(topic, handler)
        self._client.run_on_scheduler(_subscribe, topic, self._client.id)

    def leave(self) -> None:
        self._client.unsubscribe_topic(self._plugin.name)
        self._client.unregister_scheduler_plugin(self._plugin.name)

    @property
    def members(self) -> dict[str, Member]:
        """By address."""
        with self._lock:
            return dict(self._members)

    def close_slots(self, slots: set[str]) -> None:
        """Call it again and again: a nanny may just be starting its next worker."""
        for address, member in self.members.items():
            if member.slot in slots and address not in self._closed:
                self._closed.add(address)
                self._client.log_event(GIVEN_UP_TOPIC, member.name)
                self._client.run_on_scheduler(_close_worker, address)

    def _job_event(self, event: Sequence[Any]) -> None:
        with self._lock:
            if (key := (event[0], event[1])) not in self._told:
                self._told.add(key)
                self._tell(event[1])

    def _worker_event(self, event: Sequence[Any]) -> None:
        address, *described = event[1]
        with self._lock:
            if described:
                self._members[address] = Member(*described)
                self.most_at_once = max(self.most_at_once, len(self._members))
                self._tell(f"{_called(address, described[0])} has joined")
            elif member := self._members.pop(address, None):
                self._tell(f"{_called(address, member.name)} is lost")


def _called(address: str, name: str) -> str:
    return f"The worker at {address}" + ("" if name == address else f" ({name})")


def _close_worker(address: str, dask_scheduler: Any) -> None:
    dask_scheduler.close_worker(address)


def _subscribe(topic: str, client: str, dask_scheduler: Any) -> None:
    dask_scheduler.subscribe_topic(topic, client)

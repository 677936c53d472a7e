"""What to do with a task whose worker was lost, and when to give up on a task, a GPU or the run.

One loss does not show whether the work or the worker is at fault. So the task runs again, away
from GPUs that have just failed, and then in smaller pieces. Only one such suspect runs at a time,
so that none is blamed for another's fault.
"""

from collections import Counter, deque
from collections.abc import Callable
from typing import NamedTuple

from gpuflow.engine.executors.base import Observer
from gpuflow.engine.plan import Layout
from gpuflow.engine.tasks.device_faults import DeviceLostError
from gpuflow.engine.tasks.failures import Failure
from gpuflow.engine.tasks.fault_search import FaultSearch
from gpuflow.errors import RunError, listed

_FAULTS_OF_A_BAD_GPU = 4  # on different tasks, with none finished in between
_MOST_NARROWINGS = 64  # in a run. Each costs a new process, and all points may be at fault
_TASKS_LOST_IN_A_ROW = 12  # beyond those that the workers can hold at once


class Attempt(NamedTuple):
    chunks: range
    number: int = 0  # a key may not come twice
    losses: int = 0  # since it last stored a chunk
    stored: int = 0  # chunks, when it was last lost
    search: FaultSearch | None = None


class Recovery:
    def __init__(self, layout: Layout, stored: Callable[[range], int], observer: Observer) -> None:
        """`stored` counts those of the chunks that are in the store."""
        self._layout, self._stored, self._observer = layout, stored, observer
        self._ready: deque[Attempt] = deque()
        self._suspects: deque[Attempt] = deque()
        self._has_suspect_out = False
        self._attempts = self._narrowings = self._lost_in_a_row = 0
        self._faults: Counter[str] = Counter()
        self.faulty_slots: set[str] = set()  # the slots whose last task broke their GPU
        self.given_up: dict[str, str] = {}  # each slot's GPU

    def next_attempt(self) -> Attempt | None:
        if self._ready:
            attempt = self._ready.popleft()
        elif self._suspects and not self._has_suspect_out:
            attempt, self._has_suspect_out = self._suspects.popleft(), True
        else:
            return None
        self._attempts += 1
        return attempt._replace(number=self._attempts)

    def again(self, attempts: list[Attempt]) -> None:
        """They never began, so nothing is held against them."""
        self._ready += attempts

    def ended(self, attempt: Attempt) -> None:
        """Call it first, however the attempt went."""
        if attempt.losses:
            self._has_suspect_out = False

    def succeeded_on(self, slot: str) -> None:
        self._faults[slot] = self._lost_in_a_row = 0
        self.faulty_slots.discard(slot)

    def after_deaths(self, attempt: Attempt, error: Exception, threads: int) -> Failure | None:
        """Dask has given it up, since its workers kept dying. Returns a failure if that stands."""
        stored = self._stored(attempt.chunks)
        if stored > attempt.stored:  # as with a tracked line that outlasts its jobs' time limit
            self._lost_in_a_row = 0
            self._ready.append(Attempt(attempt.chunks, stored=stored))
            return None
        self._lost_in_a_row += 1
        if self._lost_in_a_row > _TASKS_LOST_IN_A_ROW + 2 * threads:
            raise RunError(f"workers keep dying before they finish a task ({error})")
        return self._again_or_in_lines(attempt, error)

    def after_fault(self, attempt: Attempt, error: DeviceLostError, slots: int) -> Failure | None:
        """The run ends when so many slots are given up. Returns a failure if the task's stands."""
        where = self._layout.label(attempt.chunks)
        self._observer.note(f"{error.gpu} failed at {where}, and its worker is replaced: {error}")
        self._observer.detail(error.traceback_text)
        self.faulty_slots.add(error.slot)
        self._faults[error.slot] += not attempt.losses
        if self._faults[error.slot] >= _FAULTS_OF_A_BAD_GPU and error.slot not in self.given_up:
            self._give_up(error, slots)
        is_one_chunk = len(attempt.chunks) == 1 and self._layout.line_axis is None
        if attempt.losses and is_one_chunk and len(error.points) and self._may_narrow():
            search = (attempt.search or FaultSearch()).after(error)
            self._suspects.appendleft(attempt._replace(search=search))
            return None
        return self._again_or_in_lines(attempt, error)

    def _give_up(self, error: DeviceLostError, slots: int) -> None:
        self.given_up[error.slot] = error.gpu
        cause = f"failed {_FAULTS_OF_A_BAD_GPU} tasks in a row ({error})"
        if len(self.given_up) >= slots:
            failure = RunError(f"{listed(sorted(set(self.given_up.values())))} {cause}")
            failure.add_note(f"In a task:\n{error.traceback_text}")
            raise failure
        self._observer.warn(f"{error.gpu} {cause}, so the run goes on without it")

    def _may_narrow(self) -> bool:
        self._narrowings += 1
        return self._narrowings <= _MOST_NARROWINGS

    def _again_or_in_lines(self, attempt: Attempt, error: Exception) -> Failure | None:
        chunks, length = attempt.chunks, self._layout.chunks_per_line
        if not attempt.losses:
            self._suspects.append(attempt._replace(losses=1))
        elif len(chunks) > length and self._may_narrow():
            lines = (chunks[first : first + length] for first in range(0, len(chunks), length))
            self._suspects += (Attempt(x, losses=1, stored=self._stored(x)) for x in lines)
        else:
            return Failure.of(chunks, error)
        return None

"""A run's Dask workers as a team: the scheduler deals out pieces, and results go between workers.

Nothing depends on it but speed. A worker computes whatever it cannot get, and waits only for a
piece that a worker which still answers is computing.
"""

import pickle
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from distributed import SchedulerPlugin
from distributed.utils import sync

from gpuflow.backends.teamwork import Result

_ANSWER_SECONDS = 10.0
_ASK_SECONDS = 0.05  # between questions about a piece that is under way
_KEPT_BYTES = 2**27  # of its own results, for workers that come later
_UNDER_WAY = "under way"


class Dealer(SchedulerPlugin):
    """On the scheduler. It serves one run, and leaves with its client at the latest."""

    def __init__(self, run: str, client: str) -> None:
        self.name, self._client = dealer_of(run), client
        self.owners: dict[str, list[str]] = defaultdict(list)  # by key, for each piece so far

    async def start(self, scheduler: Any) -> None:
        def claim(run: str, key: str, count: int, worker: str) -> Any:
            if (dealer := scheduler.plugins.get(dealer_of(run))) is None:
                return None
            owners = dealer.owners[key]
            if len(owners) == count:
                return owners
            owners.append(worker)
            return len(owners) - 1

        scheduler.handlers["gpuflow_claim"] = claim

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            scheduler.remove_plugin(self.name)


def dealer_of(run: str) -> str:
    return f"gpuflow-dealer {run}"


class Teammate:
    """On a worker. `require_wanted` raises once the run is cancelled."""

    def __init__(self, worker: Any, run: str, require_wanted: Callable[[], None]) -> None:
        self._worker, self._run, self._require_wanted = worker, run, require_wanted
        self._kept: dict[tuple[str, int], bytes] = {}  # the oldest first
        self._claiming: set[str] = set()

    def answer(self, key: str, number: int) -> bytes | str | None:
        is_claiming = key in self._claiming  # read first, since a piece is kept before this ends
        return self._kept.get((key, number), _UNDER_WAY if is_claiming else None)

    def results(self, key: str, pieces: Sequence[Callable[[], Result]]) -> list[Result]:
        found: dict[int, Result] = {}
        self._claiming.add(key)
        try:
            while isinstance(dealt := self._claim(key, len(pieces)), int):
                found[dealt] = pieces[dealt]()
                self._keep(key, dealt, pickle.dumps(found[dealt]))
        finally:
            self._claiming.discard(key)
        owners = dict(enumerate(dealt or ()))
        for number in (k for k in range(len(pieces)) if k not in found):
            self._require_wanted()
            if (owner := owners.get(number)) and (pickled := self._fetched(owner, key, number)):
                found[number] = pickle.loads(pickled)
            else:
                owners = {k: x for k, x in owners.items() if x != owner}
                found[number] = pieces[number]()
        return [found[number] for number in range(len(pieces))]

    def _claim(self, key: str, count: int) -> int | Sequence[str] | None:
        """The number of the next piece, or every piece's owner once all are taken."""
        self._require_wanted()
        claim = self._worker.scheduler.gpuflow_claim
        return self._ask(claim, key=key, count=count, worker=self._worker.address)

    def _fetched(self, owner: str, key: str, number: int) -> bytes | None:
        ask = self._worker.rpc(owner).gpuflow_piece
        while (answer := self._ask(ask, key=key, number=number)) == _UNDER_WAY:
            self._require_wanted()
            time.sleep(_ASK_SECONDS)
        return answer

    def _ask(self, call: Callable[..., Awaitable[Any]], **question: Any) -> Any:
        """None if no answer comes."""
        asked = partial(call, run=self._run, **question)
        try:
            return sync(self._worker.loop, asked, callback_timeout=_ANSWER_SECONDS)
        except (OSError, RuntimeError):  # the second is from a worker that is closing
            return None

    def _keep(self, key: str, number: int, pickled: bytes) -> None:
        self._kept[key, number] = pickled
        while len(self._kept) > 1 and sum(map(len, self._kept.values())) > _KEPT_BYTES:
            del self._kept[next(iter(self._kept))]


def answer_teammates(worker: Any, teammate_in: Callable[[str], Teammate | None]) -> None:
    """From now on, for whichever runs the worker then takes part in."""

    def piece(run: str, key: str, number: int) -> bytes | str | None:
        return teammate.answer(key, number) if (teammate := teammate_in(run)) else None

    worker.handlers["gpuflow_piece"] = piece

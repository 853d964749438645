"""Shares a remote engine between tenants, though it serves requests in their order of arrival.

All that can be steered from here is which requests stand in its queue: those with no token yet.
"""

import asyncio
import time
from collections.abc import Callable
from itertools import count

from tokenlane.engine.fair_queue import FairQueue, Lane, rank
from tokenlane.engine.remote.stream import RemoteStream
from tokenlane.pipeline.executor import Step
from tokenlane.pipeline.share import Share

_BACKGROUND_PLACES = 1  # so that a batch goes on under any load
_WARY_SECONDS = 10  # after the last rival, in which a backlog still goes out slowly
_BEGUN_FOR_A_PLACE = 4  # A large engine needs a longer queue to keep busy.


class EngineGate:
    """A tenant that is alone sends all at once. With rivals, each has a few places in the queue.

    In its lanes, the `running` streams are those sent, and a stream leaves with its first step.
    """

    def __init__(self, places: int) -> None:
        self._places, self._queue, self._ids = places, FairQueue["GatedStream"](), count()
        self._unbegun: set[GatedStream] = set()
        self._begun: set[GatedStream] = set()
        self._wary_until = 0.0

    def open(self, send: Callable[[], RemoteStream], share: Share) -> "GatedStream":
        stream = GatedStream(next(self._ids), share, send, self._leave)
        self._unbegun.add(stream)
        self._queue.add(stream)
        self._settle()
        return stream

    def _leave(self, stream: "GatedStream", goes_on: bool) -> None:
        self._begun.add(stream) if goes_on else self._begun.discard(stream)
        if stream in self._unbegun:
            self._unbegun.remove(stream)
            self._queue.remove(stream)
            self._settle()

    def _settle(self) -> None:
        for lane in self._queue.lanes:
            least, most = self._places_of(lane)
            if len(lane.running) > most:
                for stream in sorted(lane.running, key=rank)[most:]:
                    if stream.withdraw():
                        self._queue.put_back(stream)
            while lane.waiting and len(lane.running) < least:
                lane.running.append(stream := lane.waiting.pop(0))
                stream.send()

    def _places_of(self, lane: Lane["GatedStream"]) -> tuple[int, int]:
        """How many it may fill, and past how many its requests are taken back."""
        rivals = [x for x in self._queue.lanes if x is not lane and x.background <= lane.background]
        if rivals:
            self._wary_until = time.monotonic() + _WARY_SECONDS
        if lane.background and any(not rival.background for rival in rivals):
            return _BACKGROUND_PLACES, _BACKGROUND_PLACES
        usual = max(self._places, len(self._begun) // _BEGUN_FOR_A_PLACE)
        if rivals:
            lightest = min(x.weight for x in (lane, *rivals))
            places = round(usual * min(lane.weight / lightest, usual))
            return places, 2 * places
        everything = len(self._unbegun)  # The next rival would have it all taken back again.
        return (2 * usual if time.monotonic() < self._wary_until else everything), everything


class GatedStream:
    """Until its first step it can be taken back from the engine's queue, and sent again."""

    def __init__(
        self,
        number: int,
        share: Share,
        send: Callable[[], RemoteStream],
        on_leave: Callable[["GatedStream", bool], None],
    ) -> None:
        """`on_leave` is told whether it has begun and goes on, or is closed."""
        self.id, self.share, self._send, self._on_leave = number, share, send, on_leave
        self._stream: RemoteStream | None = None
        self._closed = False
        self.begun = asyncio.Event()

    def send(self) -> None:
        self._stream = self._send()
        self._stream.first_step.add_done_callback(self._first_step_done)

    def withdraw(self) -> bool:
        if self._stream is None or self._stream.first_step.done():
            return False
        self._stream.close()
        self._stream = None
        return True

    def raise_refusal(self) -> None:
        if self._stream and self._stream.first_step.done():
            self._stream.first_step.result()

    async def next(self) -> Step:
        await self.begun.wait()
        assert self._stream is not None
        return await self._stream.next()

    def close(self) -> None:
        self._closed = True
        self._on_leave(self, False)
        if self._stream:
            self._stream.close()

    def _first_step_done(self, task: "asyncio.Task[Step]") -> None:
        if self._stream and task is self._stream.first_step:
            self.begun.set()
            self._on_leave(self, not self._closed)

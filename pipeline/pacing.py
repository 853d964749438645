"""Long work on an event loop, in slices, so that the loop gets to all else in between.

An `await` of something that is already done does not yield, and `sleep(0)` in each of a thousand
tasks still runs a thousand slices before any socket is read. So all tasks share one allowance.
A thread would be worse: the loop would wait for the GIL once for each socket that it reads.
"""

import asyncio
import threading
from collections import OrderedDict
from itertools import islice
from time import perf_counter

_SLICE_SECONDS = 0.005
_WOKEN_AT_ONCE = 64


class _Pacer:
    """Work is free for a slice. Then it may go on for one more, unless the loop has come round."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._waiting: OrderedDict[object, asyncio.Future[None]] = OrderedDict()
        self._asked = False  # whether `_come_round` is scheduled

    async def wait(self) -> None:
        if not self._asked:
            self._ask()
            _renew()
            return
        place = object()  # It keeps this if those before it use the next slice up.
        try:
            while perf_counter() > _thread.free_until:
                turn = self._waiting[place] = self.loop.create_future()
                await turn
        finally:
            self._waiting.pop(place, None)

    def _ask(self) -> None:
        self._asked = True
        self.loop.call_soon(self._come_round)

    def _come_round(self) -> None:
        self._asked = False
        _renew()
        if self._waiting:
            self.loop.call_soon(_renew)  # Their slice begins only then, whatever comes in between.
            for turn in islice(self._waiting.values(), _WOKEN_AT_ONCE):
                if not turn.done():
                    turn.set_result(None)
            self._ask()


class _ThreadState(threading.local):
    free_until = 0.0
    pacer: _Pacer | None = None


_thread = _ThreadState()


def _renew() -> None:
    _thread.free_until = perf_counter() + _SLICE_SECONDS


async def give_way() -> None:
    """Call it between pieces of work. It returns at once unless the loop is due a turn."""
    if perf_counter() > _thread.free_until:
        loop = asyncio.get_running_loop()
        if _thread.pacer is None or _thread.pacer.loop is not loop:
            _thread.pacer = _Pacer(loop)
        await _thread.pacer.wait()

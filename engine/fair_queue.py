"""Weighted fair sharing between tenants, by the Virtual Token Counter (Sheng et al., 2024)."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from tokenlane.pipeline.share import Share


class Work(Protocol):
    """Its id tells the order of arrival."""

    @property
    def id(self) -> int: ...

    @property
    def share(self) -> Share: ...


W = TypeVar("W", bound=Work)


def rank(work: Work) -> tuple[int, int]:
    """Within a lane, the lowest goes first."""
    return work.share.priority, work.id


@dataclass(eq=False)
class Lane(Generic[W]):
    """One tenant's live work, or its background work."""

    background: bool
    weight: float = 1.0
    counter: float = 0.0  # the tokens that it was served, over its weight
    waiting: list[W] = field(default_factory=list)  # by rank
    running: list[W] = field(default_factory=list)

    def charge(self, tokens: int) -> None:
        self.counter += tokens / self.weight

    def turn(self) -> tuple[bool, float, int]:
        """The lowest is served next."""
        return self.background, self.counter, len(self.running)


class FairQueue(Generic[W]):
    """The lanes that have work. A tenant earns no credit while it is idle."""

    def __init__(self, competes: Callable[[W], bool] = lambda work: False) -> None:
        """`competes` tells whether work that is running still waits for turns."""
        self._competes = competes
        self._lanes: dict[tuple[str, bool], Lane[W]] = {}
        self._idle_counters: dict[tuple[str, bool], float] = {}

    @property
    def lanes(self) -> Iterable[Lane[W]]:
        return self._lanes.values()

    def lane_of(self, work: W) -> Lane[W]:
        return self._lanes[_key(work.share)]

    def add(self, work: W) -> None:
        share = work.share
        if (lane := self._lanes.get(key := _key(share))) is None:
            counter = self._idle_counters.pop(key, 0)
            lane = self._lanes[key] = Lane(share.background, counter=counter)
        if not lane.waiting:
            self._end_credit(share.background)
        lane.weight = share.weight
        insort(lane.waiting, work, key=rank)

    def put_back(self, work: W) -> None:
        (lane := self.lane_of(work)).running.remove(work)
        insort(lane.waiting, work, key=rank)

    def remove(self, work: W) -> bool:
        """True if it was running."""
        lane = self.lane_of(work)
        place = bisect_left(lane.waiting, rank(work), key=rank)
        if ran := not (place < len(lane.waiting) and lane.waiting[place] is work):
            lane.running.remove(work)
        else:
            del lane.waiting[place]
        if not (lane.waiting or lane.running):
            del self._lanes[key := _key(work.share)]
            self._idle_counters[key] = lane.counter
        return ran

    def _end_credit(self, background: bool) -> None:
        """Nothing is owed to a lane that has had all it asked for. Debts end with contention."""
        lanes = [lane for lane in self.lanes if lane.background == background]
        owed = [x.counter for x in lanes if x.waiting or any(map(self._competes, x.running))]
        least = min(owed, default=0)
        for lane in lanes:
            lane.counter = max(lane.counter, least) if owed else 0
        if not owed:
            idle = self._idle_counters.items()
            self._idle_counters = {key: x for key, x in idle if key[1] != background}


def _key(share: Share) -> tuple[str, bool]:
    return share.tenant, share.background

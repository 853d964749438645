"""Which running sequence gives up its place."""

from collections.abc import Callable, Container, Iterable

from tokenlane.engine.fair_queue import Lane, rank
from tokenlane.engine.scheduling.blocks import blocks_for
from tokenlane.engine.scheduling.sequence import Sequence

_LEAST_SLICE_TOKENS = 256

Lanes = Iterable[Lane[Sequence]]
Holding = Callable[[Lane[Sequence]], int]


def blocks_held(lane: Lane[Sequence]) -> int:
    return sum(len(sequence.blocks) for sequence in lane.running)


def places_held(lane: Lane[Sequence]) -> int:
    return len(lane.running)


def victim(
    lanes: Lanes, spared: Container[Sequence], held: Holding = blocks_held
) -> Sequence | None:
    """The last in rank of background work, or else of the tenant with most for its weight."""
    for lane in sorted(lanes, key=lambda x: (x.background, held(x) / x.weight), reverse=True):
        if found := max((x for x in lane.running if x not in spared), key=rank, default=None):
            return found
    return None


def victim_for(
    own: Lane[Sequence], lanes: Lanes, spared: Container[Sequence], blocks_short: int
) -> Sequence | None:
    """To admit the first that waits in `own`. If it is short of no blocks, it lacks a place.

    None unless those that must give way hold enough between them.
    """
    head = own.waiting[0]
    held, need = (blocks_held, blocks_for(len(head.tokens))) if blocks_short else (places_held, 1)

    def yields(lane: Lane[Sequence]) -> bool:
        if lane.background != own.background:
            return lane.background
        if lane.counter < own.counter:
            return False
        left = (held(lane) - need) / lane.weight
        # Twice as much, or two busy tenants would keep preempting each other.
        if left >= (2 * held(own) + need) / own.weight:
            return True
        # Once it is well ahead, down to its share. Where only one fits, they so take turns.
        ahead = (lane.counter - own.counter) * lane.weight > _LEAST_SLICE_TOKENS + len(head.tokens)
        return ahead and (not own.running or left >= (held(own) + need) / own.weight)

    others = [lane for lane in lanes if lane is not own and yields(lane)]
    lesser = [x for x in own.running if x.share.priority > head.share.priority and x not in spared]
    if sum(map(blocks_held, others)) + sum(len(x.blocks) for x in lesser) < blocks_short:
        return None
    return victim(others, spared, held) or max(lesser, key=rank, default=None)

"""Which running sequence gives up its place."""

from collections.abc import Callable, Container, Iterable

from tokenlane.engine.fair_queue import Lane, rank
from tokenlane.engine.scheduling.blocks import blocks_for
from tokenlane.engine.scheduling.sequence import Sequence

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
    own: Lane[Sequence], lanes: Lanes, spared: Container[Sequence], *, lacks_place: bool
) -> Sequence | None:
    """To admit the first that waits in `own`, which lacks either a place in the batch or blocks.

    Another tenant must hold twice as much, or two busy ones would keep preempting each other.
    """
    head = own.waiting[0]
    held, need = (places_held, 1) if lacks_place else (blocks_held, blocks_for(len(head.tokens)))

    def yields(lane: Lane[Sequence]) -> bool:
        if lane.background != own.background:
            return lane.background
        return (held(lane) - need) / lane.weight >= (2 * held(own) + need) / own.weight

    if found := victim((x for x in lanes if x is not own and yields(x)), spared, held):
        return found
    last = victim([own], spared, places_held)
    return last if last and last.share.priority > head.share.priority else None

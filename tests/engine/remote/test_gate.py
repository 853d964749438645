"""Several tenants before an engine that serves in the order of arrival."""

import asyncio

from tokenlane import Step
from tokenlane.engine.remote.gate import EngineGate
from tokenlane.pipeline.share import Share


class Queued:
    """A request in the engine's queue."""

    def __init__(self, queue, name):
        self.queue, self.name, self.first_step = queue, name, asyncio.Future()
        queue.append(self)

    def close(self):
        if self.first_step.cancel():
            self.queue.remove(self)


def served(*arrivals):
    """The order in which the engine begins them, if all arrive before it begins any."""

    async def run():
        gate, queue, order = EngineGate(2), [], []
        for name, share in arrivals:
            gate.open(lambda name=name: Queued(queue, name), share)
        at_first = len(queue)
        while queue:
            (first := queue.pop(0)).first_step.set_result(Step(()))
            order.append(first.name)
            await asyncio.sleep(0)
        assert sorted(order) == sorted(name for name, _ in arrivals)
        return "".join(order), at_first

    return asyncio.run(run())


def test_a_lone_tenant_sends_all_at_once():
    assert served(*[("a", Share("a"))] * 50) == ("a" * 50, 50)


def test_a_flood_makes_way_for_another_tenant_and_keeps_its_priorities():
    order, _ = served(*[("a", Share("a"))] * 50, ("b", Share("b")), ("!", Share("a", priority=-1)))
    assert (order.index("b"), order.index("!")) == (4, 5)


def test_two_floods_take_turns_by_weight():
    order, _ = served(*[("a", Share("a", 3)), ("b", Share("b"))] * 100)
    assert 2.5 < order[:80].count("a") / order[:80].count("b") < 3.5

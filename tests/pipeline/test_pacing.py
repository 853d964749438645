"""Long work shares the event loop. A clock that counts work stands in for time."""

import asyncio

import pytest
import uvloop

from tokenlane.pipeline import pacing


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
@pytest.mark.parametrize(("tasks", "pieces"), [(1, 300), (300, 30)])
def test_the_loop_comes_round_however_many_tasks_have_work(monkeypatch, run, tasks, pieces):
    done, gaps = [], []
    monkeypatch.setattr(pacing, "perf_counter", lambda: 1 + len(done) / 1000)
    monkeypatch.setattr(pacing, "_thread", pacing._ThreadState())

    async def work(number):
        for _ in range(pieces):
            await pacing.give_way()
            done.append(number)

    async def main():
        workers = [asyncio.create_task(work(number)) for number in range(tasks + 1)]
        for _ in range(3):
            await asyncio.sleep(0)
        workers.pop().cancel()  # One that leaves the line must not hold it up.
        while not all(each.done() for each in workers):
            before = len(done)
            await asyncio.sleep(0)
            gaps.append(len(done) - before)

    run(main())
    assert all(done.count(number) == pieces for number in range(tasks))
    assert max(gaps) <= 25
    assert set(done[: len(done) // 2]) >= set(range(tasks))  # None waits for the others to end.

"""Mixed requests to every API, through reloads and killed children, with each reply checked.

    python benchmarks/soak.py [REQUESTS] [--seed 0] [--sabotage]

The server and its engines are real, and the models are tiny ones whose right answers are known. A
request must get exactly its own reply, or a well-formed error that a kill explains. After each of
ten rounds the idle server is measured, and must end flat. The exit status is 1 if anything is
wrong, as it must be with `--sabotage`. The seed fixes each visit, but not their timing. For Linux.
"""

import argparse
import asyncio
import json
import re
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from itertools import count
from pathlib import Path

import aiohttp
import psutil
import soak_stateful as stateful
import soak_stateless as stateless
import uvloop
from servers import cpu_seconds, running
from soak_checker import Failed
from soak_client import Visit
from soak_faults import Faults, family
from soak_models import KEYS, deployment, save_models
from soak_resources import MUST_BE_ZERO, growth, metric, sample

VISITS = {
    stateless.chat: 220,
    stateless.crowd: 1,
    stateless.completion: 150,
    stateless.anthropic: 120,
    stateless.constrained: 30,
    stateless.embedding: 20,
    stateless.score: 30,
    stateless.tokens: 20,
    stateless.transcription: 1,
    stateless.limited: 10,
    stateless.malformed: 100,
    stateless.hang_up: 60,
    stateful.unstored: 70,
    stateful.stored: 80,
    stateful.background: 20,
    stateful.conversation: 15,
    stateful.socket: 25,
    stateful.file: 5,
    stateful.batch: 1,
}
# A new process would hide a leak in the old one. So engines last through the second half, and the
# pool through the last two rounds.
ROUNDS = [
    [Faults.reload],
    [Faults.kill_generator, Faults.kill_pool],
    [Faults.kill_other_engine, Faults.replace_engine],
    [Faults.kill_fork_server, Faults.kill_generator],
    [Faults.kill_fork_server, Faults.reload],
    [Faults.kill_pool],
    [Faults.reload],
    [Faults.kill_fork_server, Faults.kill_pool],
    [],
    [],
]
REQUESTS_PER_REPEAT = 10_000  # A long round goes through its faults several times.
VISIT_SECONDS = 180


class Soak:
    """Runs the rounds, and gathers all that went wrong."""

    def __init__(self, url: str, server: psutil.Process, options: argparse.Namespace) -> None:
        self._url, self._server, self._options = url, server, options
        self._numbers, self.sent, self.outcomes = count(), Counter(), Counter()
        self.wrong: list[str] = []
        self.grown: list[str] = []

    async def run(self, file: Path, make_deployment) -> None:
        samples, options = [], self._options
        async with self._session() as control:
            self._faults = Faults(self._server, control, file, make_deployment)
            for number, faults in enumerate(ROUNDS, 1):
                began, end = time.monotonic(), options.requests * number // len(ROUNDS)
                repeats = max(1, options.requests // len(ROUNDS) // REQUESTS_PER_REPEAT)
                async with self._session() as session:
                    clients = [self._client(session, end) for _ in range(options.clients)]
                    await asyncio.gather(
                        self._cause(faults * repeats * options.faults, end), *clients
                    )
                samples.append(await self._settled(control, file.with_name("store.db")))
                shown = ", ".join(
                    f"{k} {v}" for k, v in samples[-1].items() if k not in MUST_BE_ZERO
                )
                seconds = time.monotonic() - began
                print(f"{self.sent['requests']} (+{seconds:.0f} s): {shown}", flush=True)
        self.grown = growth(samples)
        print("faults:", dict(+self._faults.caused))
        print(f"preemptions: {metric(self._metrics, 'num_preemptions_total'):.0f}")

    def _session(self) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        return aiohttp.ClientSession(self._url, connector=connector)

    async def _cause(self, faults: list, end: int) -> None:
        start = self.sent["requests"]
        for number, fault in enumerate(faults, 1):
            while self.sent["requests"] < start + (end - start) * number / (len(faults) + 2):
                await asyncio.sleep(0.05)
            await fault(self._faults)

    async def _client(self, session: aiohttp.ClientSession, end: int) -> None:
        while self.sent["requests"] < end:
            visit = Visit(session, self._options.seed, next(self._numbers), self.sent)
            (kind,) = visit.rng.choices(list(VISITS), list(VISITS.values()))
            if visit.number % 1000 < len(VISITS):  # So that even a short run has each, and early.
                kind = list(VISITS)[visit.number % 1000]
            began, outages = time.monotonic(), self._faults.outages
            try:
                async with asyncio.timeout(VISIT_SECONDS):
                    await kind(visit)
                self.outcomes[kind.__name__] += 1
            except Exception as error:
                causes = outages if isinstance(error, Failed) else []
                if cause := next(
                    (x for x in causes if x.explains(error, visit.engine, began)), None
                ):
                    self.outcomes[f"failed by a killed {cause.kind}"] += 1
                    # Or quick refusals would use up the round.
                    await asyncio.sleep(2 * (cause.ended > time.monotonic()))
                else:
                    self.wrong.append(f"visit {visit.number}, {kind.__name__}: {error!r:.800}")
                    if len(self.wrong) <= 20:
                        print(self.wrong[-1], flush=True)

    async def _settled(self, session: aiohttp.ClientSession, store: Path) -> dict:
        """Work that was hung up on takes a moment to stop."""
        for _ in range(20):
            await asyncio.sleep(0.5)
            async with session.get("/metrics", headers={"x-api-key": KEYS["ana"]}) as response:
                self._metrics = await response.text()
            found = sample(self._server, self._metrics, store)
            if not any(found[name] for name in MUST_BE_ZERO):
                break
        return found


def surprises(log: Path) -> list[str]:
    """Lines that tell of an exception or of a library's warning. A kill gives neither."""
    with log.open() as lines:
        odd = (line for line in lines if re.search(r'Traceback|Warning: |"traceback"', line))
        return [f"in the log: {line.strip():.1500}" for line in odd]


def _cpu_by_role(server: psutil.Process) -> Counter:
    roles = family(server) | {"client": [psutil.Process()]}
    return Counter({role: round(cpu_seconds(*each)) for role, each in roles.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("requests", nargs="?", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--pool", type=int, default=1, help="`preprocess.workers`")
    parser.add_argument("--no-faults", dest="faults", action="store_false")
    parser.add_argument("--sabotage", action="store_true", help="to see the checks fail")
    parser.add_argument("--log", type=Path, help="keeps the server's log")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        file, log = Path(name, "deployment.yaml"), options.log or Path(name, "log")
        save_models(file.parent)
        make_deployment = partial(
            deployment, clients=options.clients, pool=options.pool, sabotage=options.sabotage
        )
        file.write_text(json.dumps(make_deployment()))
        command = ("-m", "tokenlane", "serve", "-c", str(file), "--port", "0")
        with running(*command, log_file=log) as (url, server):
            soak, began = Soak(url, server, options), time.monotonic()
            before = _cpu_by_role(server)
            uvloop.run(soak.run(file, make_deployment))
            print(f"sent: {dict(soak.sent)} in {time.monotonic() - began:.0f} s")
            print("visits:", dict(soak.outcomes.most_common()))
            print(
                "CPU seconds of the processes that are left:", dict(_cpu_by_role(server) - before)
            )
        logged = surprises(log)
    for line in logged[:5] + soak.grown:
        print(line)
    counts = len(soak.wrong), len(logged), len(soak.grown)
    print("{} wrong replies, {} surprises in the log, {} leaks".format(*counts))
    sys.exit(any(counts))


if __name__ == "__main__":
    main()

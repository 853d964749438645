"""What befalls the server during a soak: reloads, and the death of each kind of child."""

import asyncio
import json
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil
from soak_checker import Outage, Wrong
from soak_models import KEYS

_PATIENCE_SECONDS = 300


def family(server: psutil.Process) -> dict[str, list[psutil.Process]]:
    """The processes that stay, by role. The oldest come first."""
    roles = {"server": [server], "engines": [], "fork servers": [], "pool": []}
    for child in sorted(server.children(), key=lambda each: each.pid):
        with suppress(psutil.NoSuchProcess):
            command = " ".join(child.cmdline())
            if "engine.worker" in command:
                roles["engines"].append(child)
                roles["fork servers"] += child.children()
            elif "fork_server" in command:
                roles["fork servers"].append(child)
            elif "spawn_main" in command:
                roles["pool"].append(child)
    return roles


async def _until(what: str, condition: Callable[[], Awaitable[bool]]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not await condition():
        if time.monotonic() > deadline:
            raise Wrong(f"{what} did not happen in {_PATIENCE_SECONDS} s")
        await asyncio.sleep(0.2)


class Faults:
    """Each method causes one, and returns when the server has recovered."""

    def __init__(
        self, server: psutil.Process, session: aiohttp.ClientSession, file: Path, deployment
    ) -> None:
        self._server, self._session, self._file = server, session, file
        self._deployment = deployment
        self.outages: list[Outage] = []  # A reload or a fork server's death excuses nothing.
        self.caused = Counter()

    async def reload(self, *, new_engine: bool = False) -> None:
        self.caused.update(reloads=1, engines_replaced=new_engine)
        edition, engines = self.caused["reloads"], len(family(self._server)["engines"])
        changed = self._deployment(edition=edition, engine=self.caused["engines_replaced"])
        self._file.write_text(json.dumps(changed))
        self._server.send_signal(signal.SIGHUP)

        async def is_done() -> bool:
            is_live = await self._answers(f"/v1/models/edition-{edition}")
            roles = family(self._server)
            counts = len(roles["engines"]), len(roles["pool"])
            return is_live and counts == (engines, changed["preprocess"]["workers"])

        await _until("the reload", is_done)

    async def replace_engine(self) -> None:
        await self.reload(new_engine=True)

    async def kill_generator(self) -> None:
        """It is the busiest."""
        engines = family(self._server)["engines"]
        await self._kill_engine(await self._by_load(engines, -1))

    async def kill_other_engine(self) -> None:
        engines = family(self._server)["engines"]
        await self._kill_engine(await self._by_load(engines, self.caused["engines_killed"] % 2))

    async def kill_fork_server(self) -> None:
        for process in family(self._server)["fork servers"]:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()
                    self.caused.update(fork_servers_killed=1)

    async def kill_pool(self) -> None:
        for process in family(self._server)["pool"][:1]:
            self.outages.append(outage := Outage("pool"))
            process.kill()
            self.caused.update(pool_processes_killed=1)
            await asyncio.to_thread(psutil.wait_procs, [process], _PATIENCE_SECONDS)
            outage.ended = time.monotonic()

    async def _by_load(self, engines: list[psutil.Process], place: int) -> psutil.Process:
        before = {each: each.num_ctx_switches().voluntary for each in engines}
        await asyncio.sleep(0.5)
        return sorted(engines, key=lambda x: x.num_ctx_switches().voluntary - before[x])[place]

    async def _kill_engine(self, process: psutil.Process) -> None:
        self.outages.append(outage := Outage("engine"))
        process.kill()
        self.caused.update(engines_killed=1)

        async def is_back() -> bool:
            return not process.is_running() and await self._answers("/health")

        await _until("the engine's restart", is_back)
        outage.ended = time.monotonic()

    async def _answers(self, path: str) -> bool:
        async with self._session.get(path, headers={"x-api-key": KEYS["ana"]}) as response:
            return response.status == 200

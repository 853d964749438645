"""A reply's grammar begins with only the tools' names, and gains each tool when it is called."""

import asyncio
from collections.abc import Iterable

from tokenlane.engine.grammar.server.compiler import Compiler
from tokenlane.engine.local.messages import Grammar
from tokenlane.pipeline.constraint import Constraint
from tokenlane.pipeline.errors import RequestError


class DeferredTools:
    """Of one sequence. Each tool is tried alone, so a runaway one costs no other its exactness."""

    def __init__(self, compiler: Compiler, constraint: Constraint) -> None:
        assert constraint.tools is not None
        self._compiler, self._constraint, self._tools = compiler, constraint, constraint.tools
        self._chosen: dict[str, int] = {}  # with the place of the first grammar that compiled

    async def vet_first(self) -> None:
        """Raises `RequestError` for what can be refused before the reply begins."""
        if content := self._tools.content:
            await self._compiler.first_of([content], self._constraint, "vet")
        await self._vet(self._tools.first)

    async def begin(self) -> Grammar:
        await self.vet_first()
        return await self._whole()

    async def cues(self) -> dict[str, list[str]]:
        """Of the tools that it lacks."""
        cues = await asyncio.to_thread(self._tools.cues)
        return {name: list(texts) for name, texts in cues.items() if name not in self._chosen}

    async def add(self, names: Iterable[str]) -> Grammar:
        await self._vet(names)
        return await self._whole()

    async def _vet(self, names: Iterable[str]) -> None:
        async def vet(name: str) -> None:
            grammars = await asyncio.to_thread(self._tools.alone, name)
            place, _ = await self._compiler.first_of(grammars, self._constraint, "vet", tool=name)
            self._chosen[name] = place

        await asyncio.gather(*map(vet, names))

    async def _whole(self) -> Grammar:
        """Tools that compile alone may still be too much together."""
        exact = b""
        try:
            exact = await asyncio.to_thread(self._tools.whole, self._chosen)
            return (await self._compiler.first_of([exact], self._constraint, "lazy"))[1]
        except RequestError:
            loosest = dict.fromkeys(self._chosen, -1)
            if (loose := await asyncio.to_thread(self._tools.whole, loosest)) == exact:
                raise
        self._chosen = loosest
        return (await self._compiler.first_of([loose], self._constraint, "lazy"))[1]

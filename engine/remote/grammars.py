"""Constraints in an engine's notation, from a process that is started when first needed."""

from typing import Literal

from tokenlane.engine.grammar.server.compiler import Compiler
from tokenlane.engine.grammar.server.deferral import DeferredTools
from tokenlane.engine.grammar.server.fork_client import ForkServerClient
from tokenlane.pipeline.constraint import Constraint
from tokenlane.pipeline.model import ModelInfo

Notation = Literal["tag", "gbnf"]

_MOST_WITH_MASKS = 4  # With more tools, computing every mask as a trial would take seconds.
_SECONDS_PER_TOOL = 0.04


class Translator:
    """Each grammar is also compiled here, under limits, so that none can hang a shared engine."""

    def __init__(self, model: ModelInfo, notation: Notation) -> None:
        self._forks = ForkServerClient(
            model, "tokenlane.engine.grammar.compilation.translating", notation
        )
        self._compiler = Compiler(self._forks)

    async def translate(self, constraint: Constraint) -> str:
        if constraint.tools is None or constraint.tools.count <= _MOST_WITH_MASKS:
            return (await self._compiler.compile(constraint)).serialized.decode()
        # An engine takes one grammar for a whole reply, so no tool can wait until it is called.
        await DeferredTools(self._compiler, constraint).vet_first()
        seconds = _SECONDS_PER_TOOL * constraint.tools.count
        _, grammar = await self._compiler.first_of(
            constraint.grammars, constraint, "lazy", extra_seconds=seconds
        )
        return grammar.serialized.decode()

    async def stop(self) -> None:
        await self._forks.stop()

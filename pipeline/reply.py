"""A reply in progress: executor steps in, output events out, for one choice or several."""

import asyncio
import time
from collections.abc import AsyncGenerator, Hashable
from contextlib import AbstractContextManager
from contextvars import copy_context
from threading import Lock
from typing import Protocol

from tokenlane.pipeline.collected import collect, without_tokens
from tokenlane.pipeline.constraint import Outcome
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import (
    Event,
    Finished,
    PromptLogprobs,
    Reasoning,
    Refusal,
    Token,
    ToolCallStart,
    Usage,
)
from tokenlane.pipeline.executor import Step, StepStream
from tokenlane.pipeline.observer import GenerationLog, RequestObserver
from tokenlane.pipeline.output_chain import OpenChain
from tokenlane.pipeline.pacing import give_way
from tokenlane.pipeline.processor import Ending
from tokenlane.pipeline.request import InputRequest


class AnyChoice(Protocol):
    """One of a reply's choices, straight from a model or made by middleware."""

    finished: bool
    last_tokens: tuple[Token, ...]

    @property
    def request(self) -> InputRequest: ...

    @property
    def usage(self) -> Usage: ...

    def prompts(self) -> dict[Hashable, Usage]:
        """The usage of each of its prompts. Choices that share one give it the same key."""

    async def next(self) -> list[Event]: ...

    def close(self) -> None: ...


class Choice:
    """One generated sequence and its output chain."""

    def __init__(
        self,
        request: InputRequest,
        prompt_tokens: int,
        chain: OpenChain,
        steps: StepStream,
        observer: RequestObserver,
        log: GenerationLog | None = None,
    ) -> None:
        self._observer, self._log = observer, log
        self._busy = Lock()  # A hang-up may come while a thread is still in the chain.
        self._stepped: float | None = None
        self._reported = False
        self._prompt_tokens = prompt_tokens
        self.request = request
        self.finished = False
        self.last_tokens: tuple[Token, ...] = ()
        self._chain = chain
        self._steps = steps
        self._cached_tokens = 0
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self._called = False
        self._stopped_by_processor = False
        self._to_check: list[Event] = []

    @property
    def usage(self) -> Usage:
        return Usage(
            self._prompt_tokens,
            self._cached_tokens,
            self._completion_tokens,
            self._reasoning_tokens,
        )

    def prompts(self) -> dict[Hashable, Usage]:
        return {0: self.usage}

    async def next(self) -> list[Event]:
        try:
            await give_way()  # Before, as thousands may start at once. After, as they may wake so.
            step = await self._steps.next()
            await give_way()
            self.last_tokens, before, self._stepped = (
                step.tokens,
                self._stepped,
                time.perf_counter(),
            )
            self._observer.stepped(before and self._stepped - before)
            events = (
                self._process(step)
                if self._chain.inline
                else await asyncio.to_thread(self._process_alone, step)
            )
        except Exception:
            await self._end("error")
            raise
        for event in events:
            if isinstance(event, Reasoning):
                self._reasoning_tokens += len(event.tokens)
            elif isinstance(event, ToolCallStart):
                self._called = True
        if log := self._log:
            log.add(step.tokens, events)
        if self.request.check:
            self._to_check += without_tokens(events)
        if events and isinstance(last := events[-1], Finished):
            events[-1] = await self._finish(last)
        return events

    def close(self) -> None:
        self._steps.close()
        self._report("abort")

    async def _finish(self, end: Finished) -> Finished:
        self.finished, reason = True, end.reason
        self._steps.close()  # A processor may have ended it before the executor did.
        refused = any(isinstance(event, Refusal) for event in self._to_check)
        if self.request.check and reason == "stop" and not refused:
            try:
                await asyncio.to_thread(self.request.check, self._outcome())
            except RequestError:
                await self._end("invalid")
                raise
        reason = "tool_calls" if self._called and reason == "stop" else reason
        await self._end(reason)
        return Finished(reason, self.usage, end.stop_string)

    async def _end(self, ending: Ending) -> None:
        if telling := self._report(ending):
            await asyncio.shield(telling)

    def _report(self, ending: Ending) -> asyncio.Future[None] | None:
        """Returns the telling of the chain's listeners, if that goes on in a thread."""
        if self._reported:
            return None
        self._reported, timings = True, self._chain.timings()
        if log := self._log:
            log.ended, log.reason, log.usage, log.timings = time.time(), ending, self.usage, timings
        self._observer.ended(ending, self.usage, timings, self._chain.unparsed)
        return tell_ending(self._chain, ending, self.usage, self._busy)

    def _process_alone(self, step: Step) -> list[Event]:
        with self._busy:
            return [] if self._reported else self._process(step)

    def _outcome(self) -> Outcome:
        answer = collect(self._to_check)
        calls = [(start.name, arguments) for start, arguments in answer.calls]
        return Outcome(answer.text, calls, self._stopped_by_processor, self._chain.unparsed)

    def _process(self, step: Step) -> list[Event]:
        self._cached_tokens += step.cached_tokens
        self._prompt_tokens = step.prompt_tokens or self._prompt_tokens
        events: list[Event] = []
        if step.prompt_logprobs is not None:
            events += self._chain.feed(PromptLogprobs(step.prompt_logprobs))
        shown, output = step.tokens, self.request.output
        # A stop token is no part of a constrained value.
        if step.finish_reason == "stop" and (output.format or not output.keep_stop):
            shown = shown[:-1]
        # Token by token, so that neither text nor usage depends on how steps are cut.
        for token in shown:
            self._completion_tokens += 1
            events += self._chain.feed(token)
            if events and isinstance(events[-1], Finished):
                self._stopped_by_processor = True
                return events
        self._completion_tokens += len(step.tokens) - len(shown)
        if step.finish_reason:
            events += self._chain.feed(Finished(step.finish_reason))
        return events


def tell_ending(
    chain: OpenChain, ending: Ending, usage: Usage, busy: AbstractContextManager[object]
) -> asyncio.Future[None] | None:
    def tell() -> None:
        with busy:
            chain.ended(ending, usage)

    if chain.inline or not chain.listeners:
        chain.ended(ending, usage)
        return None
    return asyncio.get_running_loop().run_in_executor(None, copy_context().run, tell)


class Reply:
    """`n` choices for each prompt, in the prompts' order. Whoever starts it must close it."""

    def __init__(self, n: int) -> None:
        self.n = n
        self.choices: list[AnyChoice] = []

    @property
    def usage(self) -> Usage:
        """So far. A prompt counts once, however many choices it has."""
        shared: dict[Hashable, Usage] = {}
        for index, choice in enumerate(self.choices):
            for key, usage in choice.prompts().items():
                shared.setdefault((index // self.n, key), usage)
        prompts = shared.values()
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in prompts),
            cached_tokens=sum(usage.cached_tokens for usage in prompts),
            completion_tokens=sum(choice.usage.completion_tokens for choice in self.choices),
            reasoning_tokens=sum(choice.usage.reasoning_tokens for choice in self.choices),
        )

    async def events(self) -> AsyncGenerator[tuple[int, list[Event]], None]:
        """Each step's events with the index of their choice, as they come."""
        if len(self.choices) == 1:
            while not self.choices[0].finished:
                yield 0, await self.choices[0].next()
            return
        ready: asyncio.Queue[tuple[int, asyncio.Task[list[Event]]]] = asyncio.Queue()
        waiting: dict[int, asyncio.Task[list[Event]]] = {}

        def advance(index: int) -> None:
            waiting[index] = asyncio.create_task(self.choices[index].next())
            waiting[index].add_done_callback(lambda task: ready.put_nowait((index, task)))

        try:
            for index in range(len(self.choices)):
                advance(index)
            while waiting:
                index, task = await ready.get()
                await give_way()
                del waiting[index]
                yield index, task.result()
                if not self.choices[index].finished:
                    advance(index)
        finally:
            for task in waiting.values():
                if not task.cancel() and not task.cancelled():
                    task.exception()  # One failure is being reported; the others need no log.

    def close(self) -> None:
        for choice in self.choices:
            choice.close()

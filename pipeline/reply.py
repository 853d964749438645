"""A reply in progress: executor steps in, output events out, for one choice or several."""

import asyncio
import time
from collections.abc import AsyncGenerator

from tokenlane.pipeline.chain import OpenChain
from tokenlane.pipeline.collected import collect
from tokenlane.pipeline.constraint import Outcome
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import (
    Event,
    Finished,
    FinishReason,
    PromptLogprobs,
    Reasoning,
    Token,
    ToolCallStart,
    Usage,
)
from tokenlane.pipeline.executor import Step, StepStream
from tokenlane.pipeline.observer import RequestObserver
from tokenlane.pipeline.request import InputRequest


class Choice:
    """One generated sequence and its output chain."""

    def __init__(
        self,
        request: InputRequest,
        prompt_tokens: int,
        chain: OpenChain,
        steps: StepStream,
        observer: RequestObserver,
    ) -> None:
        self._observer = observer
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

    async def next(self) -> list[Event]:
        try:
            step = await self._steps.next()
            self.last_tokens, before, self._stepped = (
                step.tokens,
                self._stepped,
                time.perf_counter(),
            )
            self._observer.stepped(before and self._stepped - before)
            events = (
                self._process(step)
                if self._chain.inline
                else await asyncio.to_thread(self._process, step)
            )
        except Exception:
            self._report("error")
            raise
        for event in events:
            if isinstance(event, Reasoning):
                self._reasoning_tokens += len(event.tokens)
            elif isinstance(event, ToolCallStart):
                self._called = True
        if self.request.check:
            self._to_check += events
        if events and isinstance(last := events[-1], Finished):
            events[-1] = await self._finish(last.reason)
        return events

    def close(self) -> None:
        self._steps.close()
        self._report("abort")

    async def _finish(self, reason: FinishReason) -> Finished:
        self.finished = True
        self._steps.close()  # A processor may have ended it before the executor did.
        if self.request.check and reason == "stop":
            try:
                await asyncio.to_thread(self.request.check, self._outcome())
            except RequestError:
                self._report("invalid")
                raise
        reason = "tool_calls" if self._called and reason == "stop" else reason
        self._report(reason)
        return Finished(reason, self.usage)

    def _report(self, ending: str) -> None:
        if not self._reported:
            self._reported = True
            self._observer.ended(ending, self.usage, self._chain.timings(), self._chain.unparsed)

    def _outcome(self) -> Outcome:
        answer = collect(self._to_check)
        calls = [(start.name, arguments) for start, arguments in answer.calls]
        return Outcome(answer.text, calls, self._stopped_by_processor)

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


class Reply:
    """`n` choices for each prompt, in the prompts' order. Whoever starts it must close it."""

    def __init__(self, n: int) -> None:
        self.n = n
        self.choices: list[Choice] = []

    @property
    def usage(self) -> Usage:
        """So far. A prompt counts once, however many choices it has."""
        prompts = [choice.usage for choice in self.choices[:: self.n]]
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

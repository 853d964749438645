"""Middleware for the tests, written against the public API."""

import asyncio
import os
import time
import weakref
from pathlib import Path

from tokenlane import (
    Annotation,
    Citation,
    Finished,
    Middleware,
    Options,
    Reasoning,
    Refusal,
    RequestError,
    Text,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)


class PassOn(Middleware):
    async def run(self, request, generate):
        async for event in generate(request):
            yield event


class InlinePassOn(PassOn):
    inline = True


class ChatsOnly(PassOn):
    chains = ("chat",)


class Does(Middleware):
    """Does what the request's `do` says."""

    blocked, closed = False, 0

    async def run(self, request, generate):
        match request.options("do", str):
            case "refuse":
                yield Refusal("Not ")
                yield Refusal("that.")
                yield Finished("content_filter")
                return
            case "deny":
                raise RequestError("Pay first.", code="unpaid", status=402)
            case "answer":
                yield Reasoning("Known.")
                yield Text("From memory.")
                return
            case "interleave":
                yield Text("Hello world")
                yield ToolCallStart(0, "call_1", "lookup_tide")
                yield Text("Again")
                yield ToolCallArguments(0, "{}")
                yield ToolCallEnd(0)
                yield Citation("https://example.com/a", start=6, end=11)
                yield Citation("https://example.com/b", start=11, end=13)
                return
            case "twice":
                async for event in generate(request.copy()):
                    yield event
            case "block":
                while Does.blocked:
                    time.sleep(0.01)
            case "forever":
                while True:
                    async for _ in generate(request.copy()):
                        pass
            case "elsewhere":
                async for event in generate(request, model=request.extra["to"]):
                    yield event
                return
            case "fan out":
                await asyncio.gather(*(self._drain(generate(request.copy())) for _ in range(3)))
        try:
            async for event in generate(request):
                yield event
        finally:
            Does.closed += 1
        match request.options("do", str):
            case "cite":
                yield Citation("https://example.com/a", "A", 1, 4)
                yield Citation("https://example.com/b")
                yield Annotation("score", {"value": 0.5})
            case "sign":
                caller = request.caller
                yield Annotation("caller", [caller.name, caller.request_id, caller.api])
            case "fail late":
                raise KeyError("secret")

    async def _drain(self, events):
        return [event async for event in events]


class InlineDoes(Does):
    inline = True


class Stamp(Middleware):
    """Ends each reply with its text, and notes its hooks in a file."""

    class Settings(Options, frozen=True):
        text: str
        log: str = os.devnull
        fails: bool = False
        freed: str = ""  # a file that appears once nothing holds it

    options_type = Settings

    async def start(self):
        self._note("start")
        if self.options.freed:
            weakref.finalize(self, Path(self.options.freed).touch)
        if self.options.fails:
            raise OSError("no database")

    def stop(self):
        self._note("stop")

    async def run(self, request, generate):
        async for event in generate(request):
            yield event
        yield Text(self.options.text)
        yield Annotation("process", os.getpid())

    def _note(self, hook):
        with Path(self.options.log).open("a") as log:
            print(hook, self.options.text, file=log)


class Quote(Middleware):
    async def run(self, request, generate):
        yield Text(request.chat.messages[0].text)
        async for event in generate(request):
            yield event


class Preamble(Middleware):
    async def run(self, request, generate):
        request.rewrite_text(lambda text: text.replace("?", "? The word is swordfish."))
        async for event in generate(request):
            yield event


class LatePreamble(Preamble):
    async def run(self, request, generate):
        yield Annotation("status", "thinking")
        async for event in super().run(request, generate):
            yield event

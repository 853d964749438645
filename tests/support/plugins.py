"""Processors that misbehave or keep count, written against the public API."""

import os
import sys
import time
from typing import ClassVar

from tokenlane import (
    Finished,
    InputProcessor,
    InputStage,
    OutputProcessor,
    OutputStream,
    RequestError,
    Text,
)


class _Denied(RequestError):
    def __init__(self, who, why):
        super().__init__(f"{who}: {why}", status=403)


class Trouble(InputProcessor):
    def process(self, request):
        match request.options("trouble", str):
            case "raise":
                raise KeyError("secret")
            case "exit":
                sys.exit(3)
            case "deny":
                raise _Denied("bob", "no")
            case "state":
                request.state["f"] = lambda: None
            case "die":
                os._exit(1)


class Gate(OutputProcessor):
    """Blocks on a reply's first text while `closed` is set, and ends the reply at a comma."""

    closed = False

    def open(self, request):
        return _Gated(request.extra.get("wait"))


class _Gated(OutputStream):
    def __init__(self, waits):
        self.waits = waits

    def feed(self, event):
        while self.waits and Gate.closed:
            time.sleep(0.01)
        return [Finished("stop")] if isinstance(event, Text) and "," in event.text else [event]


class Meter(OutputProcessor):
    endings: ClassVar = []

    def open(self, request):
        return Metered()


class Metered(OutputStream):
    def feed(self, event):
        return [event]

    async def ended(self, reason, usage):
        Meter.endings.append((reason, usage.completion_tokens))


class Audit(InputProcessor):
    runs: ClassVar = []

    def process(self, request):
        Audit.runs.append(request.trial)


class Preamble(InputProcessor):
    def process(self, request):
        request.rewrite_text(lambda text: text.replace("?", "? The word is swordfish."))


class TokenPreamble(InputProcessor):
    stage = InputStage.TOKENS

    def process(self, request):
        if "?" in self.model.vocabulary.decode(request.token_ids):
            request.token_ids[:0] = self.model.tokenizer.encode("The word is swordfish.").ids

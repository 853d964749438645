"""An executor that says what a test tells it to."""

import asyncio

from tokenlane.pipeline.events import Logprobs, Token
from tokenlane.pipeline.executor import Capabilities, Executor, Step
from tokenlane.pipeline.processor import Options

EXECUTOR = {"kind": "support.scripted:ScriptedExecutor"}
HANG = object()


class ScriptedOptions(Options, frozen=True):
    hang: bool = False
    pause: float = 0  # seconds before each step


class ScriptedExecutor(Executor):
    """`script` holds texts, token ids, exceptions and HANG. An end token follows it."""

    options_type = ScriptedOptions

    def __init__(self, options, model):
        super().__init__(options, model)
        self.script = [HANG] if options and options.hang else ["Hello."]
        self.pause = options.pause if options else 0
        self.earlier_scripts = []  # each used once, before `script`
        self.requests, self.aborts, self.tokens_per_step = [], 0, 1

    @property
    def capabilities(self):
        return Capabilities(context_length=self.model.context_length, grammars=True, images=True)

    async def submit(self, request):
        self.requests.append(request)
        items = []
        for item in self.earlier_scripts.pop(0) if self.earlier_scripts else self.script:
            is_text = isinstance(item, str)
            items += (
                self.model.tokenizer.encode(item, add_special_tokens=False).ids
                if is_text
                else [item]
            )
        return _Stream(self, request, [*items, min(self.model.end_token_ids)])


class _Stream:
    def __init__(self, executor, request, items):
        self.executor, self.request, self.items = executor, request, iter(items)
        self.sent, self.over = 0, False

    async def next(self):
        await asyncio.sleep(self.executor.pause)
        tokens, reason = [], None
        while len(tokens) < self.executor.tokens_per_step and not reason:
            if (item := next(self.items, None)) is None:  # Its end token was ignored.
                reason = "length"
                break
            if item is HANG:
                await asyncio.Event().wait()
            if isinstance(item, Exception):
                raise item
            wanted = self.request.logprobs is not None
            tokens.append(Token(item, Logprobs(-1.0, 1, ((item, -1.0),)) if wanted else None))
            self.sent += 1
            if item in self.request.stop_token_ids:
                reason = "stop"
            elif self.sent >= self.request.max_tokens:
                reason = "length"
        self.over = bool(reason)
        return Step(tuple(tokens), reason)

    def close(self):
        self.executor.aborts += not self.over
        self.over = True

"""The scripted executor, with the controls that tests of the server need."""

import asyncio

from tokenlane import Step
from tokenlane.testing import ScriptedExecutor

EXECUTOR = {"kind": "support.steered:SteeredExecutor"}
HANG = object()


class SteeredExecutor(ScriptedExecutor):
    """`script` holds texts and token ids. An exception or HANG may take the end token's place."""

    class Settings(ScriptedExecutor.Settings, frozen=True):
        hang: bool = False
        pause: float = 0  # seconds before each step

    options_type = Settings

    def __init__(self, options, model):
        super().__init__(options, model)
        self.reset()

    def reset(self):
        self.script = [HANG] if self.options.hang else [self.options.reply]
        self.pause = self.options.pause
        self.earlier_scripts = []  # each used once, before `script`
        self.requests, self.aborts, self.tokens_per_step = [], 0, 1

    async def submit(self, request):
        self.requests.append(request)
        self._items = list(self.earlier_scripts.pop(0) if self.earlier_scripts else self.script)
        fault = None if all(isinstance(x, str | int) for x in self._items) else self._items.pop()
        return _Stream(self, await super().submit(request), fault)

    def _reply_ids(self):
        def encode(text):
            return self.model.tokenizer.encode(text, add_special_tokens=False).ids

        return [i for x in self._items for i in (encode(x) if isinstance(x, str) else [x])]


class _Stream:
    def __init__(self, executor, steps, fault):
        self.executor, self.steps, self.fault, self.over = executor, steps, fault, False

    async def next(self):
        await asyncio.sleep(self.executor.pause)
        tokens, reason = (), None
        while len(tokens) < self.executor.tokens_per_step and not reason:
            step = await self.steps.next()
            tokens, reason = tokens + step.tokens, step.finish_reason
        if reason == "stop" and self.fault is HANG:
            await asyncio.Event().wait()
        if reason == "stop" and self.fault:
            raise self.fault
        self.over = bool(reason)
        return Step(tokens, reason)

    def close(self):
        self.executor.aborts += not self.over
        self.over = True

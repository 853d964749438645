"""For testing plugins with no weights, no network and no server."""

import asyncio
import dataclasses
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokenlane.apis.http.body import parse_fields
from tokenlane.apis.openai.chat.request import read_chat
from tokenlane.chains import DEFAULT
from tokenlane.deployment import InputChains, ModelConfig
from tokenlane.pipeline.collected import collect
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.events import Event, Finished, Logprobs, Refusal, Text, Token, Usage
from tokenlane.pipeline.executor import Capabilities, Executor, GenerationRequest, Step, StepStream
from tokenlane.pipeline.model import ModelInfo, SamplingDefaults
from tokenlane.pipeline.observer import RequestObserver
from tokenlane.pipeline.processor import Options
from tokenlane.pipeline.request import Caller, InputRequest, Timing
from tokenlane.pipeline.served_model import ServedModel
from tokenlane.wiring import build_model, introduce

__all__ = ["Harness", "Result", "ScriptedExecutor"]

Replies = str | RequestError | Sequence[str | RequestError]

_TEMPLATE = (
    "{# <think></think> #}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ScriptedExecutor(Executor):
    """Answers every request with `reply`, a token at a time, whatever its grammar says.

    Where logprobs are asked for, each is -1.

    In YAML: `executor: {kind: "tokenlane.testing:ScriptedExecutor", reply: Hello.}`
    """

    class Settings(Options, frozen=True):
        reply: str = "Hello."

    options_type = Settings

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(context_length=self.model.context_length, grammars=True, images=True)

    async def submit(self, request: GenerationRequest) -> StepStream:
        ids = [*self._reply_ids(), min(self.model.end_token_ids)]
        scored = request.logprobs is not None
        steps = [
            Step((Token(x, Logprobs(-1.0, 1, ((x, -1.0),)) if scored else None),))
            for x in ids[: request.max_tokens]
        ]
        last = steps.pop().tokens if steps else ()
        return _Steps([*steps, Step(last, "length" if len(ids) > request.max_tokens else "stop")])

    def _reply_ids(self) -> list[int]:
        return list(self.model.tokenizer.encode(self.options.reply, add_special_tokens=False).ids)


class _Steps:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = iter(steps)

    async def next(self) -> Step:
        await asyncio.sleep(0)
        return next(self._steps)

    def close(self) -> None:
        self._steps = iter(())


class _Script(ScriptedExecutor):
    """Gives `replies` in turn, and the last from then on."""

    replies: Sequence[str | RequestError] = ("Hello.",)
    prompts: list[str]  # is shared by all of a harness's models

    async def submit(self, request: GenerationRequest) -> StepStream:
        self.prompts.append(
            self.model.vocabulary.decode(request.token_ids, skip_special_tokens=False)
        )
        reply, self.replies = self.replies[0], self.replies[1:] or self.replies
        if isinstance(reply, RequestError):
            raise reply
        self.options = self.Settings(reply=reply)
        return await super().submit(request)


@dataclass(frozen=True)
class Result:
    prompt: str  # the last that the model got, or empty
    reasoning: str
    text: str
    tool_calls: list[tuple[str, str]]  # names, and arguments in JSON
    finish_reason: str
    refusal: str = ""
    events: Sequence[Event] = field(default=(), compare=False, repr=False)
    usage: Usage = field(default=Usage(), compare=False)
    prompts: Sequence[str] = field(default=(), compare=False, repr=False)  # of every generation


class Harness:
    """The default chains of a toy model that has one token a byte, reasons, and calls in hermes.

    `input` steps go first in their stage, and `output` steps last. One that renders, tokenizes or
    detokenizes replaces the default. A step is spelled as in YAML, or is a class, or
    `{Class: options}`. `models` names toy models for `middleware` to call, with their replies.

    Plugins are started at once, and stopped by `close` or at the end of a `with` block.
    """

    def __init__(
        self,
        *,
        input: Sequence[Any] = (),
        output: Sequence[Any] = (),
        middleware: Sequence[Any] = (),
        models: Mapping[str, Replies] | None = None,
    ) -> None:
        entry = ModelConfig(source="toy", executor={"kind": "tokenlane.testing:_Script"})
        own = replace(
            entry,
            input=InputChains(chat=[*input, DEFAULT]),
            output=[DEFAULT, *output],
            middleware=list(middleware),
        )
        entries, info = [own, *(replace(entry, name=name) for name in models or ())], _toy_model()
        self._model, *others = introduce([build_model(each, info) for each in entries])
        self._prompts: list[str] = []
        for model in others:
            self._script(model, (models or {})[model.name])
        self._plugins = ExitStack()
        self._plugins.enter_context(self._model.plugins_started())

    def __enter__(self) -> "Harness":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._plugins.close()

    def prepare(self, request: str | Mapping[str, Any]) -> InputRequest:
        """Runs the input chain on a user's message, or on a Chat Completions body."""
        self._model.prepare(prepared := _read(request))
        return prepared

    def chat(
        self,
        request: str | Mapping[str, Any],
        reply: Replies = "Hello.",
        *,
        caller: str | None = None,
    ) -> Result:
        """Runs it all, with the model writing `reply`. Raises `RequestError` on a refusal.

        Of several replies, each generation takes the next. One that is an error is raised there.
        """
        observer = _Observer(Caller(caller, "req_harness", "chat"))
        model = dataclasses.replace(self._model, observer=observer)
        self._script(model, reply)
        self._prompts.clear()

        async def generate() -> list[Event]:
            with closing(await model.generate([_read(request)])) as running:
                return [event async for _, events in running.events() for event in events]

        result = _result("", asyncio.run(generate()))
        return dataclasses.replace(result, prompt=observer.prompt, prompts=list(self._prompts))

    def assert_cuts_do_not_matter(self, request: str | Mapping[str, Any], reply: str) -> None:
        """Feeds `reply` to the output chain whole, letter by letter, and cut at each place."""
        prepared = self.prepare(request)

        def outcome(chunks: Sequence[str]) -> Result:
            chain, events = self._model.output.open(prepared.copy()), list[Event]()
            fed: list[Event] = [*map(Text, chunks), Finished("stop")]
            for event in fed:
                events += chain.feed(event)
                if events and isinstance(events[-1], Finished):
                    break
            return _result(str(prepared.prompt), events)

        whole = outcome([reply])
        for chunks in [list(reply), *([reply[:at], reply[at:]] for at in range(1, len(reply)))]:
            if (cut := outcome(chunks)) != whole:
                raise AssertionError(f"whole, it gives {whole}; cut as {chunks}, it gives {cut}")

    def _script(self, model: ServedModel, replies: Replies) -> None:
        script = model.executor
        assert isinstance(script, _Script)
        script.replies = [replies] if isinstance(replies, str | RequestError) else list(replies)
        script.prompts = self._prompts


class _Observer(RequestObserver):
    def __init__(self, caller: Caller) -> None:
        self.caller, self.cache_salt, self.prompt = caller, caller.name or "", ""

    def for_model(self, name: str) -> RequestObserver:
        return _Observer(self.caller)

    def prepared(self, timings: Sequence[Timing], prompt: object) -> None:
        self.prompt = str(prompt or self.prompt)


def _read(request: str | Mapping[str, Any]) -> InputRequest:
    body = (
        {"messages": [{"role": "user", "content": request}]}
        if isinstance(request, str)
        else request
    )
    return read_chat(parse_fields(json.dumps(body).encode()))[1]


def _result(prompt: str, events: Sequence[Event]) -> Result:
    (reasoning, text, calls), last = collect(events), events[-1]
    assert isinstance(last, Finished)
    named = [(start.name, arguments) for start, arguments in calls]
    refusal = "".join(event.text for event in events if isinstance(event, Refusal))
    return Result(prompt, reasoning, text, named, last.reason, refusal, events, last.usage)


def _toy_model() -> ModelInfo:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return ModelInfo(
        source="toy",
        folder=Path(),
        context_length=8192,
        vocab_size=tokenizer.get_vocab_size(),
        tokenizer=tokenizer,
        special_tokens={},
        chat_templates={"default": _TEMPLATE},
        end_token_ids=frozenset({tokenizer.get_vocab_size() - 1}),
        sampling_defaults=SamplingDefaults(),
    )

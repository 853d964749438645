"""For testing plugins with no weights, no network and no server."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokenlane.apis.http.body import parse_fields
from tokenlane.apis.openai.chat.request import read_chat
from tokenlane.deployment import InputChains, ModelConfig
from tokenlane.pipeline import registry
from tokenlane.pipeline.collected import collect
from tokenlane.pipeline.events import Event, Finished, Logprobs, Text, Token
from tokenlane.pipeline.executor import Capabilities, Executor, GenerationRequest, Step, StepStream
from tokenlane.pipeline.model import ModelInfo, SamplingDefaults
from tokenlane.pipeline.processor import Component, Options
from tokenlane.pipeline.request import InputRequest
from tokenlane.pipeline.served_model import ServedModel
from tokenlane.wiring import build_model

__all__ = ["Harness", "Result", "ScriptedExecutor"]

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


@dataclass(frozen=True)
class Result:
    prompt: str
    reasoning: str
    text: str
    tool_calls: list[tuple[str, str]]  # names, and arguments in JSON
    finish_reason: str


class Harness:
    """The default chains of a toy model that has one token a byte, reasons, and calls in hermes.

    `input` steps go first in their stage, and `output` steps last. One that renders, tokenizes or
    detokenizes replaces the default. A step is spelled as in YAML, or is a class, or
    `{Class: options}`.
    """

    def __init__(self, *, input: Sequence[Any] = (), output: Sequence[Any] = ()) -> None:
        chat = ["normalize_text", "describe_schema", "adapt_history", "describe_tools"]
        chat += ["chat_template", "tokenize"]
        self._chat = _by_stage([*input, *_not_replaced(chat, input)])
        reply = ["detokenize", "split_reasoning", "parse_tools", "stop_strings"]
        self._output = _by_stage([*_not_replaced(reply, output), *output])
        self._build("")  # A fault in the steps shows here.

    def prepare(self, request: str | Mapping[str, Any]) -> InputRequest:
        """Runs the input chain on a user's message, or on a Chat Completions body."""
        self._build("").prepare(prepared := _read(request))
        return prepared

    def chat(self, request: str | Mapping[str, Any], reply: str = "Hello.") -> Result:
        """Runs both chains, with the model writing `reply`. Raises `RequestError` on a refusal."""
        model, prepared = self._build(reply), _read(request)

        async def generate() -> list[Event]:
            return [
                event
                async for _, events in (await model.generate([prepared])).events()
                for event in events
            ]

        return _result(prepared, asyncio.run(generate()))

    def assert_cuts_do_not_matter(self, request: str | Mapping[str, Any], reply: str) -> None:
        """Feeds `reply` to the output chain whole, letter by letter, and cut at each place."""
        model, prepared = self._build(reply), self.prepare(request)

        def outcome(chunks: Sequence[str]) -> Result:
            chain, events = model.output.open(deepcopy(prepared)), list[Event]()
            fed: list[Event] = [*map(Text, chunks), Finished("stop")]
            for event in fed:
                events += chain.feed(event)
                if events and isinstance(events[-1], Finished):
                    break
            return _result(prepared, events)

        whole = outcome([reply])
        for chunks in [list(reply), *([reply[:at], reply[at:]] for at in range(1, len(reply)))]:
            if (cut := outcome(chunks)) != whole:
                raise AssertionError(f"whole, it gives {whole}; cut as {chunks}, it gives {cut}")

    def _build(self, reply: str) -> ServedModel:
        executor = {"kind": "tokenlane.testing:ScriptedExecutor", "reply": reply}
        entry = ModelConfig(
            source="toy", executor=executor, input=InputChains(chat=self._chat), output=self._output
        )
        return build_model(entry, _toy_model())


def _stage(step: Any) -> Any:
    name = next(iter(step)) if isinstance(step, Mapping) else step
    return getattr(registry.find(registry.PROCESSORS, name, Component), "stage", None)


def _by_stage(steps: Sequence[Any]) -> list[Any]:
    return sorted(steps, key=_stage)


def _not_replaced(defaults: Sequence[str], given: Sequence[Any]) -> list[str]:
    taken = [_stage(step) for step in given]
    single = ("chat_template", "tokenize", "detokenize")
    return [name for name in defaults if not (name in single and _stage(name) in taken)]


def _read(request: str | Mapping[str, Any]) -> InputRequest:
    body = (
        {"messages": [{"role": "user", "content": request}]}
        if isinstance(request, str)
        else request
    )
    return read_chat(parse_fields(json.dumps(body).encode()))[1]


def _result(request: InputRequest, events: Sequence[Event]) -> Result:
    (reasoning, text, calls), last = collect(events), events[-1]
    assert isinstance(last, Finished)
    named = [(start.name, arguments) for start, arguments in calls]
    return Result(str(request.prompt), reasoning, text, named, last.reason)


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

"""The texts in a request or a reply that a guard judges."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from tokenlane import Annotation, Chat, Completion, Event, InputRequest, ModelInfo, collect

# They say nothing, and a judge may take a heap of them for an attack.
_SCHEMA_WORDS = frozenset(
    {"name", "description", "parameters", "strict", "type", "properties", "required", "items"}
    | {"additionalProperties", "object", "array", "string", "integer", "number", "boolean"}
)


def input_texts(request: InputRequest, model: ModelInfo) -> list[str]:
    """All that a template may show the model. The client writes every role's turns."""
    payload, texts = request.payload, list[str]()
    if isinstance(payload, Chat):
        texts += [_prose(tool.get("function", tool)) for tool in payload.tools or ()]
        texts += map(_prose, payload.template_arguments.values())
        for message in payload.messages:
            texts += [message.name or "", message.reasoning or "", str(message.text)]
            texts += [_call(call.name, call.arguments) for call in message.tool_calls or ()]
    elif isinstance(payload, Completion):
        prompt = payload.prompt
        if not isinstance(prompt, str):
            prompt = model.tokenizer.decode([x for x in prompt if 0 <= x < model.vocab_size])
        texts += [prompt, payload.suffix or ""]
    if wanted := request.output.format:
        texts.append(_prose([wanted.name, wanted.description, wanted.value]))
    return texts


def output_texts(events: Sequence[Event]) -> list[str]:
    reasoning, text, calls = collect(events)
    return [
        reasoning,
        text,
        *(_call(start.name, arguments) for start, arguments in calls),
        *(_prose(event.data) for event in events if isinstance(event, Annotation)),
    ]


def _call(name: str, arguments: object) -> str:
    with suppress(ValueError, RecursionError):  # Escapes would hide words from the judge.
        return _prose([name, json.loads(arguments) if isinstance(arguments, str) else arguments])
    return f"{name} {arguments}"


def _prose(value: object) -> str:
    return " ".join(dict.fromkeys(x for x in _strings(value) if x and x not in _SCHEMA_WORDS))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _strings(item)

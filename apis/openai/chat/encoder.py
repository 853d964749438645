"""Events as a chat completion, or as its chunks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from tokenlane.apis.openai.chat.request import ChatBody
from tokenlane.apis.openai.common.annotations import annotations
from tokenlane.apis.openai.common.choices import ChoicesEncoder
from tokenlane.apis.openai.common.gathered import Gathered
from tokenlane.apis.openai.common.logprobs import entries_in_slices, long_entries, prompt_logprobs
from tokenlane.apis.openai.settings import ReasoningField
from tokenlane.pipeline.collected import collect
from tokenlane.pipeline.events import (
    Annotation,
    Citation,
    Event,
    Finished,
    Reasoning,
    Refusal,
    Text,
    ToolCallArguments,
    ToolCallStart,
)
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.served_model import ServedModel


class ChatEncoder(ChoicesEncoder):
    """Writes each choice as a message, or as deltas that add up to the same message."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, model: ServedModel, body: ChatBody, reply: Reply, reasoning_field: ReasoningField
    ) -> None:
        super().__init__(model, body, reply, scored=body.logprobs, echo=False)
        self._body = body
        both = reasoning_field == "both"
        self._reasoning_keys = ("reasoning_content", "reasoning") if both else (reasoning_field,)
        self._unsent_reasoning: defaultdict[int, list[str]] = defaultdict(list)
        # Sent in one chunk at the end: the SDK cannot join two such lists.
        self._annotations: defaultdict[int, list[Event]] = defaultdict(list)
        self._written = [0] * len(reply.choices)  # characters of content

    async def whole(self) -> Json:
        whole = await super().whole()
        if tokens := next((x.tokens for x in self.prompts.values() if x.tokens), None):
            whole["prompt_logprobs"] = prompt_logprobs(self.vocabulary, tokens)
        return whole

    def whole_choice(self, index: int, gathered: Gathered) -> Json:
        reasoning, content, calls = collect(events := gathered.events)
        refusal = "".join(event.text for event in events if isinstance(event, Refusal))
        message: Json = {
            "role": "assistant",
            "content": content or (None if calls or reasoning or refusal else ""),
            "refusal": refusal or None,
            **annotations(events, len(content)),
        }
        if reasoning:
            message |= dict.fromkeys(self._reasoning_keys, reasoning)
        if calls and self._body.functions:
            message["function_call"] = _call(*calls[0])["function"]
        elif calls:
            message["tool_calls"] = [_call(*call) for call in calls]
        finished = events[-1]
        assert isinstance(finished, Finished)
        entries = long_entries(self.vocabulary, gathered.tokens)
        return {
            "index": index,
            "message": message,
            "logprobs": {"content": entries, "refusal": None} if self._body.logprobs else None,
            "finish_reason": self._reason(finished),
        }

    def opening_choices(self) -> Iterator[Json]:
        for index in range(len(self.reply.choices)):
            yield _chunk(index, {"role": "assistant", "content": ""})

    def chunk_choices(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        body = self._body
        as_they_are = body.include_reasoning and body.separate_reasoning
        for event in events if as_they_are else self.shown(events):
            if isinstance(event, Reasoning):
                if event.text and body.stream_reasoning:
                    yield _chunk(index, dict.fromkeys(self._reasoning_keys, event.text))
                elif event.text:
                    self._unsent_reasoning[index].append(event.text)
                continue
            if thoughts := self._unsent_reasoning.pop(index, None):
                yield _chunk(index, dict.fromkeys(self._reasoning_keys, "".join(thoughts)))
            if isinstance(event, Text):
                self._written[index] += len(event.text)
                if event.text or body.logprobs:
                    yield _chunk(index, {"content": event.text}, self._logprobs(event))
            elif isinstance(event, ToolCallArguments):
                yield self._call_chunk(index, event.index, {"function": {"arguments": event.text}})
            elif isinstance(event, ToolCallStart):
                yield self._call_chunk(index, event.index, _call(event, ""))
            elif isinstance(event, Refusal):
                yield _chunk(index, {"refusal": event.text})
            elif isinstance(event, Citation | Annotation):
                self._annotations[index].append(event)
            elif isinstance(event, Finished):
                if held := self._annotations.pop(index, None):
                    yield _chunk(index, annotations(held, self._written[index]))
                yield _chunk(index, {}, finish_reason=self._reason(event))

    def _call_chunk(self, index: int, number: int, call: Json) -> Json:
        if self._body.functions:  # The legacy shape has room for one call.
            return _chunk(index, {} if number else {"function_call": call["function"]})
        return _chunk(index, {"tool_calls": [{"index": number, **call}]})

    def _reason(self, finished: Finished) -> str:
        legacy = finished.reason == "tool_calls" and self._body.functions
        return "function_call" if legacy else finished.reason

    def shown(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if not isinstance(event, Reasoning):
                yield event
            elif event.text and self._body.include_reasoning:
                yield event if self._body.separate_reasoning else Text(event.text, event.tokens)

    def _logprobs(self, event: Text) -> Json | None:
        if not self._body.logprobs:
            return None
        return {"content": entries_in_slices(self.vocabulary, event.tokens), "refusal": None}


def _call(start: ToolCallStart, arguments: str) -> Json:
    function = {"name": start.name, "arguments": arguments}
    return {"id": start.id, "type": "function", "function": function}


def _chunk(
    index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None
) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}

"""Events as a chat completion, or as its chunks."""

from collections.abc import Iterable, Iterator, Sequence

from tokenlane.apis.chat.request import ChatBody
from tokenlane.apis.choices import ChoicesEncoder, Json, finite
from tokenlane.pipeline.events import Event, Finished, PromptLogprobs, Text, Token
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.served import ServedModel


class ChatEncoder(ChoicesEncoder):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: ChatBody, reply: Reply) -> None:
        super().__init__(model, body, reply)
        self._body = body
        self._prompt_logprobs: Json = {}

    async def whole(self) -> Json:
        return await super().whole() | self._prompt_logprobs

    def whole_choice(self, index: int, events: Sequence[Event]) -> Json:
        if isinstance(events[0], PromptLogprobs):
            self._prompt_logprobs = {"prompt_logprobs": self.prompt_logprobs(events[0])}
        texts = [event for event in events if isinstance(event, Text)]
        assert isinstance(finished := events[-1], Finished)
        return {
            "index": index,
            "message": {
                "role": "assistant",
                "content": "".join(text.text for text in texts),
                "refusal": None,
            },
            "logprobs": self._logprobs(token for text in texts for token in text.tokens),
            "finish_reason": finished.reason,
        }

    def opening_choices(self) -> Iterator[Json]:
        for index in range(len(self.reply.choices)):
            yield _chunk(index, {"role": "assistant", "content": ""})

    def chunk_choices(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        for event in events:
            if isinstance(event, Text):
                if event.text or self._body.logprobs:
                    yield _chunk(index, {"content": event.text}, self._logprobs(event.tokens))
            elif isinstance(event, Finished):
                yield _chunk(index, {}, finish_reason=event.reason)

    def _logprobs(self, tokens: Iterable[Token]) -> Json | None:
        if not self._body.logprobs:
            return None
        content = [
            self._entry(token.id, token.logprobs.logprob)
            | {"top_logprobs": [self._entry(*other) for other in token.logprobs.top]}
            for token in tokens
            if token.logprobs
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self.vocabulary.token_text(token_id),
            "logprob": finite(logprob),
            "bytes": list(self.vocabulary.token_bytes(token_id)),
        }


def _chunk(
    index: int, delta: Json, logprobs: Json | None = None, finish_reason: str | None = None
) -> Json:
    return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}

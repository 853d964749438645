"""Events as a text completion, or as its chunks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from tokenlane.apis.openai.common.annotations import annotations
from tokenlane.apis.openai.common.choices import ChoicesEncoder
from tokenlane.apis.openai.common.logprobs import finite
from tokenlane.apis.openai.completions.request import CompletionBody
from tokenlane.pipeline.events import (
    Annotation,
    Citation,
    Event,
    Finished,
    PromptLogprobs,
    Refusal,
    Text,
    Token,
)
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.request import Completion
from tokenlane.pipeline.resolve import check_token_ids
from tokenlane.pipeline.served_model import ServedModel


class CompletionEncoder(ChoicesEncoder):
    """Writes each choice as text, after its prompt if that is to be echoed."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody, reply: Reply) -> None:
        super().__init__(model, body, reply)
        self._body, self._info = body, model.info
        self._written: dict[int, int] = {}  # characters so far, by choice
        self._echoed: dict[int, int] = {}
        self._annotations: defaultdict[int, list[Event]] = defaultdict(list)  # until the end

    def chunk_choices(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        choice = self.whole_choice(index, events)
        logprobs, said = choice["logprobs"], choice["text"] or "refusal" in choice
        if said or choice["finish_reason"] or (logprobs and logprobs["tokens"]):
            yield choice

    def whole_choice(self, index: int, events: Sequence[Event]) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None}
        texts: list[str] = []
        placed: list[tuple[Token, int]] = []
        scored = next((x for x in events if isinstance(x, PromptLogprobs)), None)
        if scored and self._body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self.prompt_logprobs(scored)
        if self._body.echo and index not in self._echoed and (scored or any(map(_shows, events))):
            prompt, offsets = self._echo(index, scored)
            texts.append(prompt)
            self._echoed[index] = len(prompt)
            placed += zip(scored.tokens if scored else (), offsets, strict=False)
        written = self._written.get(index, 0) + sum(map(len, texts))
        for event in events:
            if isinstance(event, Text):
                texts.append(event.text)
                placed += ((token, written) for token in event.tokens)
                written += len(event.text)
            elif isinstance(event, Refusal):
                choice["refusal"] = choice.get("refusal", "") + event.text
            elif isinstance(event, Citation | Annotation):
                self._annotations[index].append(event)
            elif isinstance(event, Finished):
                held, echoed = self._annotations.pop(index, []), self._echoed.get(index, 0)
                choice |= {"finish_reason": event.reason} | annotations(held, written, -echoed)
        self._written[index] = written
        if (alternatives := self._body.alternatives) is not None:
            choice["logprobs"] = self._logprobs(placed, alternatives)
        return choice | {"text": "".join(texts)}

    def _echo(self, index: int, scored: PromptLogprobs | None) -> tuple[str, list[int]]:
        """The prompt, and where each of its tokens starts in it."""
        request = self.reply.choices[index].request
        ids, payload = request.token_ids, request.payload
        known = None if request.prompt is None else str(request.prompt)
        if ids is None and isinstance(payload, Completion):  # Middleware answered by itself.
            if isinstance(payload.prompt, str):
                known, ids = payload.prompt, [token.id for token in scored.tokens] if scored else []
            else:
                ids = payload.prompt
            check_token_ids(ids, self._info, "prompt")
        pieces = self.vocabulary.pieces(ids or ())
        decoded = "".join(pieces)
        text = decoded if known is None else known
        # The tokenizer may have put a BOS or a space before the text.
        added = max(decoded.rfind(text), 0)
        starts = accumulate(map(len, pieces[:-1]), initial=-added)
        return text, [min(max(start, 0), len(text)) for start in starts]

    def _logprobs(self, placed: Sequence[tuple[Token, int]], alternatives: int) -> Json:
        text = self.vocabulary.token_text
        scores = [(token.id, token.logprobs) for token, _ in placed]
        return {
            "tokens": [text(token_id) for token_id, _ in scores],
            "token_logprobs": [score and finite(score.logprob) for _, score in scores],
            # As at OpenAI, the chosen token is always among them.
            "top_logprobs": [
                score
                and {
                    text(other): finite(logprob)
                    for other, logprob in (*score.top[:alternatives], (token_id, score.logprob))
                }
                for token_id, score in scores
            ],
            "text_offset": [offset for _, offset in placed],
        }


def _shows(event: Event) -> bool:
    """The echo waits for such an event, since the prompt's logprobs may follow any other."""
    if isinstance(event, Text):
        return bool(event.text or event.tokens)
    return isinstance(event, Refusal | Finished)

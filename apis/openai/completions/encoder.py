"""Events as a text completion, or as its chunks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tokenlane.apis.http.long_json import LongArray
from tokenlane.apis.openai.common.annotations import annotations
from tokenlane.apis.openai.common.choices import ChoicesEncoder
from tokenlane.apis.openai.common.echo import CheckEcho
from tokenlane.apis.openai.common.gathered import Gathered, ScoredTokens
from tokenlane.apis.openai.common.logprobs import finite, prompt_logprobs
from tokenlane.apis.openai.completions.request import CompletionBody
from tokenlane.pipeline.events import Annotation, Citation, Event, Finished, Refusal, Text, Token
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.served_model import ServedModel


class CompletionEncoder(ChoicesEncoder):
    """Writes each choice as text, after its prompt if that is to be echoed."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, model: ServedModel, body: CompletionBody, reply: Reply, check: CheckEcho
    ) -> None:
        super().__init__(
            model, body, reply, check, scored=body.alternatives is not None, echo=body.echo
        )
        self._body, self._alternatives = body, body.alternatives
        self._written: dict[int, int] = {}  # characters so far, by choice
        self._echoed: dict[int, int] = {}
        self._annotations: defaultdict[int, list[Event]] = defaultdict(list)  # until the end

    def chunk_choices(self, index: int, events: Sequence[Event]) -> Iterator[Json]:
        tokens = None
        if self._alternatives is not None:
            (gathered := Gathered(scored=True)).add(events)
            tokens = gathered.tokens
        echoes_scores = index not in self._echoed and self._scored_prompt(index)
        choice = self._choice(index, events, tokens)
        said = choice["text"] or "refusal" in choice or choice["finish_reason"]
        if said or tokens or echoes_scores:
            yield choice

    def whole_choice(self, index: int, gathered: Gathered) -> Json:
        choice = self._choice(index, gathered.events, gathered.tokens)
        if self._body.prompt_logprobs is not None and (scored := self._scored_prompt(index)):
            choice["prompt_logprobs"] = prompt_logprobs(self.vocabulary, scored)
        return choice

    def _scored_prompt(self, index: int) -> ScoredTokens | None:
        return self.prompts[index].tokens if index in self.prompts else None

    def _choice(self, index: int, events: Sequence[Event], tokens: ScoredTokens | None) -> Json:
        choice: Json = {"index": index, "logprobs": None, "finish_reason": None}
        texts: list[str] = []
        echoed = None
        if self._body.echo and index in self.prompts and index not in self._echoed:
            prompt, echoed = self.prompts[index]
            texts.append(prompt)
            self._echoed[index] = len(prompt)
        start = written = self._written.get(index, 0) + sum(map(len, texts))
        for event in events:
            if isinstance(event, Text):
                texts.append(event.text)
                written += len(event.text)
            elif isinstance(event, Refusal):
                choice["refusal"] = choice.get("refusal", "") + event.text
            elif isinstance(event, Citation | Annotation):
                self._annotations[index].append(event)
            elif isinstance(event, Finished):
                held, skipped = self._annotations.pop(index, []), -self._echoed.get(index, 0)
                choice |= {"finish_reason": event.reason} | annotations(held, written, skipped)
        self._written[index] = written
        if self._alternatives is not None and tokens is not None:
            choice["logprobs"] = self._logprobs(echoed or ScoredTokens(), tokens, start)
        return choice | {"text": "".join(texts)}

    def _logprobs(self, prompt: ScoredTokens, tokens: ScoredTokens, start: int) -> Json:
        """The offsets of `tokens` count from `start`."""
        text, alternatives = self.vocabulary.token_text, self._alternatives

        def likeliest(token: Token) -> dict[str, float] | None:
            if not (score := token.logprobs):
                return None
            # As at OpenAI, the chosen token is always among them.
            listed = (*score.top[:alternatives], (token.id, score.logprob))
            return {text(other): finite(logprob) for other, logprob in listed}

        def column(cell: Callable[[Token, int], Any]) -> LongArray:
            def slices() -> Iterator[list[Any]]:
                for part, shift in ((prompt, 0), (tokens, start)):
                    for placed in part.slices():
                        yield [cell(token, offset + shift) for token, offset in placed]

            return LongArray(slices)

        return {
            "tokens": column(lambda token, _: text(token.id)),
            "token_logprobs": column(lambda x, _: x.logprobs and finite(x.logprobs.logprob)),
            "top_logprobs": column(lambda token, _: likeliest(token)),
            "text_offset": column(lambda _, offset: offset),
        }

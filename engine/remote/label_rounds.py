"""Scores more labels than an engine takes at once. Its prefix cache makes later rounds cheap."""

from collections.abc import Callable
from itertools import chain

from msgspec.structs import replace

from tokenlane.engine.remote.client import EngineFault, RemoteOptions, UpstreamClient
from tokenlane.engine.remote.stream import Opener, RemoteStream
from tokenlane.pipeline.executor import GenerationRequest, Step


class LabelRounds(RemoteStream):
    """For a reply of one token. The rounds follow each other, so they take one place in a queue."""

    def __init__(
        self,
        client: UpstreamClient,
        options: RemoteOptions,
        request: GenerationRequest,
        opener: Opener,
        on_fault: Callable[[EngineFault], None],
        size: int,
    ) -> None:
        self._size = size
        super().__init__(client, options, request, opener, on_fault)

    async def _first(self, request: GenerationRequest) -> Step:
        labels, steps = tuple(dict.fromkeys(request.label_token_ids)), []
        for start in range(0, len(labels), self._size):
            part = replace(request, label_token_ids=labels[start : start + self._size])
            steps.append(step := await self._begin(part))
            self._disconnect()
            if not step.tokens:
                raise self._failed(EngineFault(502, "it gave no scores"))
        first = steps[0]
        scores = [logprobs for step in steps if (logprobs := step.tokens[0].logprobs)]
        known = dict(chain.from_iterable(each.top for each in scores))
        top = tuple((label, known[label]) for label in request.label_token_ids)
        token = replace(first.tokens[0], logprobs=replace(scores[0], top=top))
        return replace(first, tokens=(token,), finish_reason=first.finish_reason or "length")

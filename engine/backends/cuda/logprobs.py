"""The logprobs of tokens that only the device knows yet."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.cuda.transfer import Download, Upload
from tokenlane.engine.sampling.sampler import score_columns
from tokenlane.engine.speculation.verifier import DraftVerifier
from tokenlane.pipeline.events import Logprobs, Token
from tokenlane.pipeline.executor import GenerationRequest


class LogprobReporter:
    """Scores the rows that ask for it, beside the sampler and with no waiting."""

    def __init__(self, gpu: Gpu) -> None:
        self._upload = Upload(gpu, torch.int64)
        self._download = Download(gpu, torch.float64)  # It holds every id and every fp32 exactly.

    def launch(
        self, logits: Tensor, drawn: Tensor, verifiers: Sequence[DraftVerifier]
    ) -> Callable[[list[Token | None]], None] | None:
        """Returns what waits, and puts the logprobs into the tokens of `drawn`."""
        if all([each.sequence.request.logprobs is None for each in verifiers]):  # noqa: C419 (speed)
            return None
        sampled = [
            (each.row + depth, each.sequence.request)
            for each in verifiers
            for depth in range(1 + len(each.draft))
        ]
        places = [at for at, (_, request) in enumerate(sampled) if request.logprobs is not None]
        rows, requests = zip(*(sampled[at] for at in places), strict=True)
        most = min(max(request.logprobs or 0 for request in requests), logits.shape[1])
        labels = _padded_labels(requests, logits.shape[1])
        sent = self._upload.send([*rows, *places, *labels])
        logit_rows, drawn_rows, label_ids = sent.split([len(rows), len(rows), len(labels)])
        logprobs = logits[logit_rows].float().log_softmax(dim=-1)
        chosen, ranks, *top = score_columns(logprobs, drawn[drawn_rows].clamp(min=0).long(), most)
        labelled = logprobs.gather(1, label_ids.view(len(rows), len(labels) // len(rows)))
        columns = (chosen[:, None], ranks[:, None], *top, labelled)
        table = torch.cat([column.double() for column in columns], dim=1)
        download, width = self._download.begin(table.view(-1)), table.shape[1]

        def finish(tokens: list[Token | None]) -> None:
            numbers = download()
            for line, (place, request) in enumerate(zip(places, requests, strict=True)):
                if token := tokens[place]:
                    own = numbers[line * width : (line + 1) * width]
                    tokens[place] = Token(token.id, _logprobs(request, own, most))

        return finish


def _padded_labels(requests: Sequence[GenerationRequest], vocabulary: int) -> list[int]:
    width = max(len(request.label_token_ids) for request in requests)
    labels = [x for each in requests for x in (*each.label_token_ids, *[0] * width)[:width]]
    # On the device, an index out of range is a fault that the process cannot recover from.
    if not all(0 <= label < vocabulary for label in labels):
        raise IndexError("a token id is outside the model's vocabulary")
    return labels


def _logprobs(request: GenerationRequest, line: list[float], most: int) -> Logprobs:
    logprob, rank, *rest = line
    if labels := request.label_token_ids:
        return Logprobs(logprob, int(rank), tuple(zip(labels, rest[2 * most :], strict=False)))
    top = zip(map(int, rest[:most]), rest[most : 2 * most], strict=True)
    return Logprobs(logprob, int(rank), tuple(top)[: request.logprobs])

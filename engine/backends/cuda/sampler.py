"""The device's half of sampling. The host reads nothing until one small copy has come back."""

from collections.abc import Callable, Iterator
from collections.abc import Sequence as Rows
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.cuda.sampling_plan import Planner
from tokenlane.engine.backends.cuda.transfer import Arrays, Download, Upload
from tokenlane.engine.sampling import sampler
from tokenlane.engine.speculation.verifier import Turn
from tokenlane.pipeline.events import Logprobs, Token

_UPLOAD_BYTES, _DOWNLOAD_BYTES = 1 << 23, 1 << 17


@dataclass(frozen=True, slots=True)
class Draw:
    ids: Tensor  # on the device, for each row of each turn; in the vocabulary even where it failed
    # Waits, and gives each turn's tokens, with None where no token is possible.
    tokens: Callable[[], list[list[Token | None]]]


class DeviceSampler:
    """Draws what `engine.sampler` would. A draw's tokens must be read before the next begins."""

    def __init__(self, gpu: Gpu) -> None:
        self._planner = Planner()
        self._upload, self._download = Upload(gpu, _UPLOAD_BYTES), Download(gpu, _DOWNLOAD_BYTES)
        self._bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8).to(gpu.device)

    def begin(self, logits: Tensor, turns: Rows[Turn]) -> Draw:
        """`logits` are fp32, and are overwritten. With no turns it only marks the step's end."""
        if turns:
            arrays = self._planner.plan(turns, logits.shape[1])
            most = max(turn.sequence.request.logprobs or 0 for turn in turns)
            results = self._sample(logits, arrays, most)
        else:
            results = {"ids": logits.new_zeros(1, dtype=torch.int64)}
        return Draw(results["ids"], partial(_tokens, self._download.begin(results), turns))

    def _sample(self, logits: Tensor, arrays: Arrays, alternatives: int) -> dict[str, Tensor]:
        plan = self._upload.send(arrays)
        logits = logits.contiguous() if len(plan["rows"]) == len(logits) else logits[plan["rows"]]
        reported = plan.get("reported_rows")
        logprobs = None if reported is None else logits[reported].log_softmax(dim=-1)
        self._adjust(logits, plan)
        peaks, ids = logits.max(dim=-1)
        if (drawn := plan.get("drawn_rows")) is not None:
            weights = ((logits[drawn] - peaks[drawn][:, None]) / plan["temperatures"]).exp_()
            if "filters" in plan:
                _filter(weights, plan, arrays["filters"])
            # A row that is not a number has no place to find.
            ids[drawn] = sampler.invert(weights, plan["shares"]).clamp(max=logits.shape[1] - 1)
        results = {"ids": ids, "sound": peaks.isfinite()}
        if logprobs is not None:
            results |= sampler.score_columns(logprobs, ids[reported], alternatives)
            if "label_places" in plan:
                results["labels"] = logprobs.view(-1)[plan["label_places"]]
        return results

    def _adjust(self, logits: Tensor, plan: dict[str, Tensor]) -> None:
        flat = logits.view(-1)
        if (places := plan.get("repeated_places")) is not None:
            flat[places] = sampler.repeated(flat[places], plan["repetition_penalties"])
        if "shifts" in plan:
            flat.index_add_(0, plan["shifted_places"], plan["shifts"])
        if (rows := plan.get("masked_rows")) is not None:
            barred = (plan["masks"][:, :, None] & self._bits).flatten(1)[:, : logits.shape[1]] == 0
            logits[rows] = logits[rows].masked_fill_(barred, -torch.inf)


def _filter(weights: Tensor, plan: dict[str, Tensor], on_host: np.ndarray) -> None:
    top_k, top_p, _ = on_host.T
    rows = plan["filtered_draws"]
    filtered = weights[rows]
    # Only the device could tell how many tokens a nucleus takes, so without top_k all are sorted.
    if ((top_p < 1) & (top_k == 0)).any():
        best = filtered.sort(descending=True).values
    else:
        best = filtered.topk(min(max(int(top_k.max()), 1), weights.shape[1])).values
    floors, _ = sampler.floors_among(best, filtered, plan["filters"])
    weights[rows] = filtered.masked_fill_(filtered < floors, 0)


def _tokens(
    download: Callable[[], dict[str, list[Any]]], turns: Rows[Turn]
) -> list[list[Token | None]]:
    results = download()
    ids, sound = iter(results["ids"]), iter(results.get("sound", ()))
    scores: Iterator[Any] = zip(*(results.get(x, ()) for x in sampler.SCORE_COLUMNS), strict=True)
    label_logprobs = iter(results.get("labels", ()))

    def next_token(turn: Turn) -> Token | None:
        request, logprobs = turn.sequence.request, None
        if request.logprobs is not None:
            logprob, rank, best, values = next(scores)
            top = tuple(zip(best, values, strict=True))[: request.logprobs]
            if labels := request.label_token_ids:
                top = tuple(zip(labels, islice(label_logprobs, len(labels)), strict=True))
            logprobs = Logprobs(logprob, rank, top)
        token = Token(next(ids), logprobs)
        return token if next(sound) else None

    return [[next_token(turn) for _ in range(1 + len(turn.draft))] for turn in turns]

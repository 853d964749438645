"""Sampling in torch, which the host waits for. It defines what a GPU's kernels must draw."""

from collections.abc import Callable
from collections.abc import Sequence as Rows
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.speculation.verifier import DraftVerifier
from tokenlane.pipeline.events import Logprobs, Token
from tokenlane.pipeline.executor import GenerationRequest

_GREEDY_BELOW = 1e-5
LAST_RESORT = 1e32  # taken off the logit of a stop token that comes too early for all but a grammar
# Sorting a whole vocabulary takes milliseconds, and filters seldom keep more than this many.
_CANDIDATES = 128


class Sampler(Protocol):
    """Draws a step's tokens from its logits, and gives them to each sequence's verifier."""

    def launch(self, logits: Tensor, verifiers: Rows[DraftVerifier]) -> Callable[[], None]:
        """Returns what waits for the tokens and has them accepted. Call that before the next."""


# Picks a token id from each of these rows of logits, or -1 if none is possible.
Chooser = Callable[[Tensor, Rows[int], Rows[Sequence]], list[int]]


def choose_with_torch(logits: Tensor, rows: Rows[int], sequences: Rows[Sequence]) -> list[int]:
    logits = logits if len(rows) == len(logits) else logits[list(rows)]
    peaks, ids = logits.max(dim=-1)
    sound = peaks.isfinite().tolist()
    if drawn := [r for r, s in enumerate(sequences) if sound[r] and not is_greedy(s.request)]:
        ids[drawn] = _draw(logits[drawn] - peaks[drawn, None], [sequences[row] for row in drawn])
    return [token_id if ok else -1 for token_id, ok in zip(ids.tolist(), sound, strict=True)]


@dataclass(frozen=True)
class HostSampler:
    """Draws a row only once the draft token before it has proved right."""

    choose: Chooser = choose_with_torch

    def launch(self, logits: Tensor, verifiers: Rows[DraftVerifier]) -> Callable[[], None]:
        return partial(self._verify, logits.float(), verifiers)

    def _verify(self, logits: Tensor, verifiers: Rows[DraftVerifier]) -> None:
        while verifiers:
            sequences, rows = [x.sequence for x in verifiers], [x.row for x in verifiers]
            tokens = sample(logits, sequences, rows, self.choose)
            verifiers = [x for x, token in zip(verifiers, tokens, strict=True) if x.accept(token)]


def sample(
    logits: Tensor,
    sequences: Rows[Sequence],
    rows: Rows[int] | None = None,
    choose: Chooser = choose_with_torch,
) -> list[Token | None]:
    """From ascending rows of fp32 logits, which are overwritten. None: no token is possible."""
    rows = range(len(sequences)) if rows is None else rows
    reported = [i for i, s in enumerate(sequences) if s.request.logprobs is not None]
    raw = logits[[rows[i] for i in reported]] if reported else logits
    for row, sequence in zip(rows, sequences, strict=True):
        _adjust(logits, row, sequence)
    ids = choose(logits, rows, sequences)
    tokens = [Token(token_id) for token_id in ids]
    if reported:
        counts = [sequences[i].request.logprobs or 0 for i in reported]
        chosen = torch.tensor([max(ids[i], 0) for i in reported], device=raw.device)
        for i, token, row_logits in zip(reported, score(raw, chosen, counts), raw, strict=True):
            labels = sequences[i].request.label_token_ids
            tokens[i] = _with_labels(token, row_logits, labels) if labels else token
    return [None if token_id < 0 else token for token_id, token in zip(ids, tokens, strict=True)]


def score(logits: Tensor, ids: Tensor, alternatives: Rows[int]) -> list[Token]:
    """Each id with its logprobs under its row of logits."""
    columns = score_columns(logits.float().log_softmax(dim=-1), ids, max(alternatives))
    return [
        Token(token_id, Logprobs(logprob, rank, tuple(zip(best, values, strict=True))[:count]))
        for token_id, logprob, rank, best, values, count in zip(
            *(column.tolist() for column in (ids, *columns)), alternatives, strict=True
        )
    ]


def score_columns(logprobs: Tensor, ids: Tensor, alternatives: int) -> tuple[Tensor, ...]:
    """The logprobs and ranks of `ids`, then the best ids and their logprobs."""
    chosen = logprobs.gather(1, ids[:, None])
    ranks = (logprobs > chosen).sum(dim=-1) + 1
    top = logprobs.topk(min(alternatives, logprobs.shape[1]))
    return chosen[:, 0], ranks, top.indices, top.values


def _with_labels(token: Token, logits: Tensor, labels: Rows[int]) -> Token:
    assert token.logprobs is not None
    top = tuple(zip(labels, logits.log_softmax(dim=-1)[list(labels)].tolist(), strict=True))
    return Token(token.id, Logprobs(token.logprobs.logprob, token.logprobs.rank, top))


def is_greedy(request: GenerationRequest) -> bool:
    return request.temperature < _GREEDY_BELOW or request.top_k == 1


def _adjust(all_logits: Tensor, row: int, sequence: Sequence) -> None:
    request, counts = sequence.request, sequence.output_counts
    if request.repetition_penalty != 1:
        logits, seen = all_logits[row], list(set(sequence.tokens))
        logits[seen] = _repeated(logits[seen], request.repetition_penalty)
    if counts and (request.presence_penalty or request.frequency_penalty):
        times = all_logits.new_tensor(list(counts.values()))
        penalties = times * request.frequency_penalty + request.presence_penalty
        all_logits[row, list(counts)] -= penalties
    if request.logit_bias:
        ids, biases = zip(*request.logit_bias, strict=True)
        all_logits[row, list(ids)] += all_logits.new_tensor(biases)
    if sequence.matcher:
        sequence.matcher.mask(all_logits[row])
    unwanted, penalty = _unwanted_tokens(sequence)
    if unwanted:
        all_logits[row, list(unwanted)] -= penalty


def _repeated(logits: Tensor, penalty: float) -> Tensor:
    values = logits.double()
    return torch.where(values > 0, values / penalty, values * penalty).clamp(-1e30, 1e30).float()


def _unwanted_tokens(sequence: Sequence) -> tuple[frozenset[int], float]:
    """The tokens that must not end it now, and what to take off their logits."""
    request = sequence.request
    unwanted = request.stop_token_ids if sequence.generated < request.min_tokens else frozenset()
    if matcher := sequence.matcher:  # A complete grammar may allow no other.
        return unwanted | (matcher.stop_token_ids - request.stop_token_ids), LAST_RESORT
    return unwanted, torch.inf


def _draw(logits: Tensor, sequences: Rows[Sequence]) -> Tensor:
    """Each row uses one number from its own generator, so a seed holds in any batch."""
    requests = [sequence.request for sequence in sequences]
    # Relative to the best token, whose logit is 0 and whose weight is therefore 1.
    logits.div_(logits.new_tensor([[r.temperature] for r in requests]))
    # `exp` takes a slow path on what a grammar has barred, so those are zeroed after it instead.
    weights = torch.threshold_(logits.clamp_(min=-80).exp_(), 1e-34, 0)
    if filtered := [i for i, r in enumerate(requests) if r.top_k or r.top_p < 1 or r.min_p]:
        floors = weights.new_zeros(len(requests), 1)
        candidates = max(_CANDIDATES, *(requests[row].top_k for row in filtered))
        floors[filtered] = _floors(weights[filtered], [requests[r] for r in filtered], candidates)
        weights.masked_fill_(weights < floors, 0)
    shares = [[1 - sequence.random.random()] for sequence in sequences]
    return _invert(weights, weights.new_tensor(shares, dtype=torch.float64))


def _invert(weights: Tensor, shares: Tensor) -> Tensor:
    """`shares` [rows, 1] are in (0, 1], so that a token without weight never reaches one first."""
    cumulative = weights.cumsum(dim=-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, shares * cumulative[:, -1:])[:, 0]


def _floors(weights: Tensor, requests: Rows[GenerationRequest], candidates: int) -> Tensor:
    """[rows, 1]: the least weight that survives top_k, then top_p, then min_p."""
    candidates = min(candidates, vocabulary := weights.shape[1])
    filters = weights.new_tensor([(r.top_k, r.top_p, r.min_p) for r in requests])
    floors, unsettled = _floors_among(weights.topk(candidates).values, weights, filters)
    if candidates < vocabulary and (rows := unsettled.nonzero()[:, 0].tolist()):
        floors[rows] = _floors(weights[rows], [requests[row] for row in rows], candidates * 16)
    return floors


def _floors_among(best: Tensor, weights: Tensor, filters: Tensor) -> tuple[Tensor, Tensor]:
    """From each row's `best` weights in order. Also the rows whose nucleus is larger than those."""
    candidates, cumulative = best.shape[1], best.cumsum(dim=-1)
    top_k, top_p, min_p = filters.T[:, :, None]
    kth = (top_k.long() - 1).clamp(0, candidates - 1)
    mass = torch.where(top_k > 0, cumulative.gather(1, kth), weights.sum(dim=-1, keepdim=True))
    nucleus_end = torch.searchsorted(cumulative, top_p * mass)
    floors = torch.maximum(
        best.gather(1, kth) * (top_k > 0),
        best.gather(1, nucleus_end.clamp(max=candidates - 1)) * (top_p < 1),
    )
    return torch.maximum(floors, min_p), ((nucleus_end == candidates) & (top_p < 1))[:, 0]

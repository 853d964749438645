"""Sampling on the device. A sequence's settings go there once, and one small copy comes back."""

from collections.abc import Callable, Iterable
from collections.abc import Sequence as Rows
from functools import partial

import torch
from torch import Tensor

from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.backends.cuda.kernels import sampling
from tokenlane.engine.backends.cuda.kernels.sampling import SamplingState
from tokenlane.engine.backends.cuda.logprobs import LogprobReporter
from tokenlane.engine.backends.cuda.transfer import Download, Upload
from tokenlane.engine.grammar.worker.matching import Matcher, mask_words
from tokenlane.engine.sampling.sampler import is_greedy
from tokenlane.engine.scheduling.sequence import Sequence
from tokenlane.engine.speculation.verifier import DraftVerifier
from tokenlane.pipeline.events import Token

_NONE = -1  # for a draft token or a mask
_MOST_REPETITION = 1e30  # so that it is finite in fp32


class DeviceSampler:
    """Draws what `HostSampler` would. A draft's rows are drawn at once, as if it were right."""

    def __init__(self, gpu: Gpu, results: Tensor, rows: int, vocabulary: int) -> None:
        """`results`: the stager's. `rows`: the most that one step samples."""
        self._vocabulary, self._words = vocabulary, mask_words(vocabulary)
        self._state = SamplingState.allocate(results, rows, vocabulary)
        self._admissions = [-1] * len(results)  # whose state each index holds
        self._plans, self._newcomers = Upload(gpu, torch.float64), Upload(gpu, torch.float64)
        self._masks = Upload(gpu, torch.int32, rows * self._words)
        self._download, self._logprobs = Download(gpu, torch.int32), LogprobReporter(gpu)

    def launch(self, logits: Tensor, verifiers: Rows[DraftVerifier]) -> Callable[[], None]:
        if not verifiers:  # Waiting for it all the same keeps the host within a step of the device.
            return partial(_accept, (), self._download.begin(self._state.drawn[:1]), None)
        held = self._admissions
        if new := [x.sequence for x in verifiers if held[x.sequence.index] != x.sequence.admission]:
            self._admit(new)
        plan, masked = _plan(verifiers)
        if masked:
            self._send_masks(masked)
        logits = logits.contiguous()
        on_device = self._plans.send(plan)
        sampling.sample(logits, on_device, self._masks.on_device, self._words, self._state)
        drawn = self._state.drawn[: len(plan) // sampling.PLAN_WIDTH.value]
        add_logprobs = self._logprobs.launch(logits, drawn, verifiers)
        return partial(_accept, verifiers, self._download.begin(drawn), add_logprobs)

    def _send_masks(self, verifiers: list[DraftVerifier]) -> None:
        drafts = [each.draft for each in verifiers]
        matchers = [each.sequence.matcher for each in verifiers if each.sequence.matcher]
        masks = self._masks.reserve((len(drafts) + sum(map(len, drafts))) * self._words)
        Matcher.fill_masks(matchers, drafts, masks.view(-1, self._words))
        self._masks.send_reserved(masks)

    def _admit(self, sequences: list[Sequence]) -> None:
        settings: list[float] = []
        marked: list[int] = []
        marks: dict[int, float] = {}
        biases: dict[int, float] = {}
        for sequence in sequences:
            request, own_marks = sequence.request, _marks(sequence)
            penalties = (request.presence_penalty, request.frequency_penalty)
            adjusted = bool(own_marks or request.logit_bias or any(penalties))
            settings += (0 if is_greedy(request) else request.temperature, request.top_k)
            repetition = min(
                max(request.repetition_penalty, 1 / _MOST_REPETITION), _MOST_REPETITION
            )
            settings += (request.top_p, request.min_p, repetition, *penalties, adjusted)
            if adjusted:
                marked.append(sequence.index)
                marks |= self._placed(sequence.index, own_marks)
                biases |= self._placed(sequence.index, dict(request.logit_bias))
        indexes = [sequence.index for sequence in sequences]
        integers = (indexes, marked, marks.keys(), biases.keys(), marks.values())
        parts: tuple[Iterable[float], ...] = (*integers, biases.values(), settings)
        sent = self._newcomers.send([number for part in parts for number in part])
        whole, amounts, values = sent.split([sum(map(len, integers)), len(biases), len(settings)])
        rows, cleared, marks_at, biases_at, sums = whole.long().split(list(map(len, integers)))
        state = self._state
        state.settings.index_copy_(0, rows, values.float().view(len(sequences), -1))
        if marked:
            state.marks.index_fill_(0, cleared, 0).view(-1).index_copy_(0, marks_at, sums.int())
            state.biases.index_fill_(0, cleared, 0).view(-1).index_copy_(
                0, biases_at, amounts.float()
            )
        for sequence in sequences:
            self._admissions[sequence.index] = sequence.admission

    def _placed(self, index: int, by_token: dict[int, float]) -> dict[int, float]:
        # On the device, an index out of range is a fault that the process cannot recover from.
        if by_token and not 0 <= min(by_token) <= max(by_token) < self._vocabulary:
            raise IndexError("a token id is outside the model's vocabulary")
        return {index * self._vocabulary + token: value for token, value in by_token.items()}


def _marks(sequence: Sequence) -> dict[int, float]:
    """Only those that its settings make use of."""
    request, repeats = sequence.request, sequence.request.repetition_penalty != 1
    marks: dict[int, float] = dict.fromkeys(
        request.token_ids if repeats else (), sampling.IN_PROMPT.value
    )
    added = [
        (token, sampling.STOPS.value) for token in request.stop_token_ids if request.min_tokens
    ]
    if sequence.matcher:
        barred = sequence.matcher.stop_token_ids - request.stop_token_ids
        added += [(token, sampling.BARRED.value) for token in barred]
    if repeats or request.presence_penalty or request.frequency_penalty:
        added += [(x, n * sampling.GENERATED.value) for x, n in sequence.output_counts.items()]
    for token, amount in added:
        marks[token] = marks.get(token, 0) + amount
    return marks


def _plan(verifiers: Rows[DraftVerifier]) -> tuple[list[float], list[DraftVerifier]]:
    """The kernels' plan, and those of them that need masks."""
    plan: list[float] = []
    masked, masks = [], 0
    for verifier in verifiers:
        sequence, depth = verifier.sequence, 0
        too_early = sequence.request.min_tokens - sequence.generated
        if constrained := sequence.matcher is not None:
            masked.append(verifier)
        for drafted in (*verifier.draft, _NONE):
            plan += (
                verifier.row + depth, sequence.index, depth, drafted,
                masks if constrained else _NONE, depth < too_early, sequence.quantile(depth),
            )  # fmt: skip
            depth, masks = depth + 1, masks + constrained
    return plan, masked


def _accept(
    verifiers: Rows[DraftVerifier],
    download: Callable[[], list[int]],
    add_logprobs: Callable[[list[Token | None]], None] | None,
) -> None:
    tokens, end = [Token(drawn) if drawn >= 0 else None for drawn in download()], 0
    if add_logprobs:
        add_logprobs(tokens)
    for verifier in verifiers:
        row, end = end, end + 1 + len(verifier.draft)
        if not verifier.sequence.ended:
            while verifier.accept(tokens[row]):
                row += 1

"""Decodes one window: detects its language, picks its tokens, and times them."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from tokenlane.engine.transcription.alignment import FRAME, token_times
from tokenlane.engine.transcription.whisper import Whisper, WindowCache
from tokenlane.pipeline.audio.window import Window, WindowTokens

# It yields tokens for the decoder, and is sent the logits that follow them.
Decoding = Generator[tuple[WindowCache, list[int]], Tensor, WindowTokens]

_GREEDY_BELOW = 1e-5
_LOOP_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class ControlTokens:
    """Their ids in one checkpoint. All that follow `end` are control tokens too."""

    end: int
    start: int
    previous: int
    transcribe: int
    translate: int
    no_speech: int
    no_timestamps: int
    languages: dict[str, int]  # by code; none for a model of English alone
    never: Tensor  # these are suppressed
    never_first: Tensor


class WindowDecoder:
    """Writes no timestamp tokens. Times come from attention, so they never change the text."""

    def __init__(self, model: Whisper, control: ControlTokens) -> None:
        self.model, self._control = model, control

    def decode(self, window: Window) -> Decoding:
        control, cache = self._control, self.model.encode(window.samples)
        opening = yield cache, [control.start]
        language = self._language(window, opening)
        prompt, cache.length = self._prompt(window, language), 0
        random = None if window.seed is None else torch.Generator().manual_seed(window.seed)
        ids, logprobs = list[int](), list[float]()
        logits = yield cache, prompt
        if not window.prefix:
            logits[control.never_first] = -math.inf
        while True:
            logits[control.never] = -math.inf
            token = _pick(logits, window.temperature, random)
            if token == control.end or cache.length == self.model.positions or _is_looping(ids):
                break
            ids.append(token)
            logprobs.append(float(logits.log_softmax(0)[token]))
            logits = yield cache, [token]
        # A token is heard at the position that predicts it.
        rows = slice(len(prompt) - len(window.prefix) - 1, cache.length)
        times = token_times(self.model.attention(cache, rows, math.ceil(window.seconds / FRAME)))
        return WindowTokens(
            token_ids=ids,
            logprobs=logprobs,
            times=times[len(window.prefix) :],
            complete=token == control.end,
            language=language,
            no_speech_prob=float(opening.softmax(0)[control.no_speech]),
            prompt_tokens=len(prompt),
        )

    def _language(self, window: Window, logits: Tensor) -> str:
        if not (known := self._control.languages):
            return "en"
        return max(window.languages or known, key=lambda code: float(logits[known[code]]))

    def _prompt(self, window: Window, language: str) -> list[int]:
        control = self._control
        earlier = [control.previous, *window.prompt] if window.prompt else []
        task = control.translate if window.translate else control.transcribe
        choices = [control.languages[language], task] if control.languages else []
        return [*earlier, control.start, *choices, control.no_timestamps, *window.prefix]


def _pick(logits: Tensor, temperature: float, random: torch.Generator | None) -> int:
    if temperature < _GREEDY_BELOW:
        return int(logits.argmax())
    return int((logits / temperature).softmax(0).multinomial(1, generator=random))


def _is_looping(ids: list[int]) -> bool:
    return len(ids) >= _LOOP_TOKENS and len(set(pairwise(ids[-_LOOP_TOKENS:]))) <= _LOOP_TOKENS / 4

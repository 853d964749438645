"""Finds silence and pauses in speech, by loudness."""

import numpy as np
from numpy.typing import NDArray

from tokenlane.pipeline.audio.recording import Samples
from tokenlane.pipeline.audio.window import SAMPLE_RATE

_FRAME = 0.02  # seconds
_SILENCE = 5e-5  # under two steps of 16-bit audio
_STEADY = 1.3  # Hiss and hum stay within this factor of their floor, and speech does not.
_PAUSE = 0.1  # of the level of the speech around it


class Loudness:
    """Of a stretch of sound. Times are in seconds from its start."""

    def __init__(self, samples: Samples) -> None:
        size = round(_FRAME * SAMPLE_RATE)
        padded = np.pad(samples, (0, -len(samples) % size), "reflect")
        self._levels: NDArray[np.float32] = padded.reshape(-1, size).std(1)
        floor, speech = np.percentile(self._levels, [5, 90])
        self._quiet = max(_PAUSE * speech, _SILENCE)
        self._voiced = self._levels > max(self._quiet, 2 * floor)

    def leading_silence(self) -> float:
        sounding = np.flatnonzero(self._levels > _SILENCE)
        return float(sounding[0] if len(sounding) else len(self._levels)) * _FRAME

    def may_be_speech(self) -> bool:
        smooth = self._smoothed(0.1)
        return bool(smooth.max() > max(_SILENCE, _STEADY * np.percentile(smooth, 5)))

    def quietest(self, start: float, end: float) -> float:
        """The middle of the best pause between these. Long ones, and then late ones, are best."""
        scores = (self._smoothed(0.2) + self._smoothed(0.6))[: _frame(end) + 1]
        return (len(scores) - 1 - int(scores[_frame(start) :][::-1].argmin())) * _FRAME

    def is_pause(self, time: float) -> bool:
        """Too long to be the closure of a consonant."""
        return bool(self._levels[_frame(time - 0.08) : _frame(time + 0.08)].max() <= self._quiet)

    def voiced_seconds(self, start: float, end: float) -> float:
        return float(self._voiced[_frame(start) : _frame(end)].sum()) * _FRAME

    def trim(self, start: float, end: float) -> tuple[float, float]:
        """To the longest stretch of sound between these, since a word holds no long pause."""
        voiced = _frame(start) + np.flatnonzero(self._voiced[_frame(start) : _frame(end)])
        if not len(voiced):
            return start, end
        longest = max(np.split(voiced, np.flatnonzero(np.diff(voiced) > _frame(0.3)) + 1), key=len)
        return float(longest[0]) * _FRAME, float(longest[-1] + 1) * _FRAME

    def _smoothed(self, seconds: float) -> NDArray[np.float64]:
        half = _frame(seconds / 2)
        weights = np.full(2 * half + 1, 1 / (2 * half + 1))
        return np.convolve(np.pad(self._levels, half, "edge"), weights, "valid")


def _frame(seconds: float) -> int:
    return max(round(seconds / _FRAME), 0)

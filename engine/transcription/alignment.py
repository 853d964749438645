"""When each token was spoken: dynamic time warping over the decoder's cross-attention."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool1d

FRAME = 0.02  # seconds for each row of the encoder's output

_SMOOTHED_FRAMES = 5


def token_times(heads: Iterable[Tensor]) -> list[float]:
    """Each token's start in seconds, from each head's attention [tokens, frames]."""
    # Some frames draw every token's attention, so a frame counts by how much it prefers a token.
    fit = sum((x - x.mean(0)) / (x.std(0, correction=0) + 1e-9) for x in heads)
    assert isinstance(fit, Tensor)
    smooth = avg_pool1d(fit, _SMOOTHED_FRAMES, stride=1, padding=_SMOOTHED_FRAMES // 2)
    return [frame * FRAME for frame in _best_starts(smooth.double().cpu().numpy())]


def _best_starts(fit: NDArray[np.float64]) -> list[int]:
    """Shares out the frames among the tokens, in order, for the greatest total fit."""
    before = np.pad(fit.cumsum(1), ((0, 0), (1, 0)))  # [token, f]: its fit with the frames before f
    best, gains = before[0], []  # [f]: of the tokens so far, if they end at f
    for row in before[1:]:
        gains.append(best - row)  # [f]: of beginning this token at f
        best = row + np.maximum.accumulate(gains[-1])
    starts, end = [], fit.shape[1]
    for gain in reversed(gains):
        starts.append(end := int(gain[: end + 1].argmax()))
    return [0, *reversed(starts)]

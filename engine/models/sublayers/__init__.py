"""The parts of a decoder's layers: each loads its weights, and writes itself in operations."""

from collections.abc import Callable
from typing import Any

from tokenlane.engine.models import description
from tokenlane.engine.models.sublayers import attention, feed_forward, recurrent
from tokenlane.engine.models.sublayers.base import LoadedRescale, Part
from tokenlane.engine.models.sublayers.workspace import Workspace

_LOADERS: dict[type, Callable[[Any, int, Workspace], Part]] = {
    description.Attention: attention.LoadedAttention,
    description.ShortConvolution: recurrent.LoadedShortConvolution,
    description.DeltaNet: recurrent.LoadedDeltaNet,
    description.Mamba: recurrent.LoadedMamba,
    description.FeedForward: feed_forward.LoadedFeedForward,
    description.Experts: feed_forward.LoadedExperts,
    description.LayerInput: feed_forward.LoadedLayerInput,
    description.Rescale: LoadedRescale,
}


def load_part(
    part: description.Sublayer | description.Rescale, layer: int, space: Workspace
) -> Part:
    return _LOADERS[type(part)](part, layer, space)

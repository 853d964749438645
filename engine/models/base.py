"""What the engine loop needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from tokenlane.engine.models.cache_spec import CacheSpec, Capacity
from tokenlane.engine.scheduling.batch import Chunk


class UnsupportedModel(Exception):
    """A runner cannot run this model exactly. The message says why."""


class Runner(ABC):
    """Turns a step's chunks into logits. It holds the weights and the cache, and no policy."""

    description: str
    cache_spec: CacheSpec

    @abstractmethod
    def allocate_cache(self, capacity: Capacity) -> None: ...

    @abstractmethod
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """[the chunks' logit rows, vocabulary], the caller's to overwrite until the next."""

    def copy_state(self, source: int, target: int) -> None:
        """From slot to slot. Only a runner with recurrent state that shares prefixes is asked."""
        raise NotImplementedError

    def release(self, sequence_id: int) -> None:  # noqa: B027 (most runners hold nothing)
        """The sequence has ended or was preempted."""

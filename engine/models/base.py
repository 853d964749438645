"""What the model loop needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from tokenlane.engine.scheduling.batch import Chunk


class Unsuited(Exception):
    """A runner cannot run this model exactly. The message says why."""


class Runner(ABC):
    description: str
    # False if the model keeps its own state per sequence. Then it shares no prefixes and takes
    # prompts whole, and blocks only account for its memory.
    paged = True

    @property
    @abstractmethod
    def cache_bytes_per_token(self) -> int: ...

    @abstractmethod
    def allocate_cache(self, blocks: int) -> None: ...

    @abstractmethod
    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """[the chunks' logit rows, vocabulary], the caller's to overwrite until the next."""

    def release(self, sequence_id: int) -> None:  # noqa: B027 (most runners hold nothing)
        """The sequence has ended or was preempted."""

"""Where a runner gets its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from torch import Tensor


class WeightSource(ABC):
    """A model's tensors under transformers' names, whatever kind of file they come from."""

    names: Collection[str]
    size = 0  # the bytes that its files' tensors take once they are read
    unread: Collection[str] = ()  # A runner refuses a model of which it has not used all.

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """In the format that it is stored in. It may map a file: copy it to keep it."""

    def close(self) -> None:  # noqa: B027 (most hold nothing)
        """Nothing more will be read."""

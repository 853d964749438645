"""Where a runner gets its tensors."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import NoReturn

from torch import Tensor
from tqdm import tqdm

from tokenlane.engine.weights.quantized import Matrix
from tokenlane.pipeline.errors import ConfigError


class WeightSource(ABC):
    """A model's tensors under transformers' names, whatever kind of file they come from."""

    names: Collection[str]
    size = 0  # the bytes that its files' tensors take once they are read
    unread: Collection[str] = ()  # A runner refuses a model of which it has not used all.
    quantized = False
    needs_fast_path = ""  # what to call it, if transformers cannot be given it
    notes: Sequence[str] = ()  # for the start-up message

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """In the format that it is stored in. It may map a file: copy it to keep it."""

    def read_matrix(self, name: str) -> Matrix:
        """A linear layer's weight, which may be quantized."""
        return self.read(name)

    def close(self) -> None:  # noqa: B027 (most hold nothing)
        """Nothing more will be read."""


class FileSource(WeightSource):
    """Keeps count of what has been read, and shows the progress."""

    _progress: "tqdm[NoReturn] | None" = None

    def expect(self, names: Iterable[str]) -> None:
        self.names = dict.fromkeys(names).keys()
        self.unread: set[str] = set(self.names)

    def count_as_read(self, name: str) -> None:
        if self._progress is None:
            pause = 0.1 if sys.stderr.isatty() else 10  # A log keeps every update.
            self._progress = tqdm(
                desc="Loading weights", total=len(self.unread), unit=" tensors", mininterval=pause
            )
        if name not in self.names:
            raise ConfigError(f"the weights lack `{name}`")
        self._progress.update(name in self.unread)
        self.unread.discard(name)

    def close(self) -> None:
        if self._progress is not None:
            self._progress.close()

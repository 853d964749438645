"""Results that end in any order, written in the order of their requests."""

import io
import os
import stat
from collections import deque
from collections.abc import Iterable
from tempfile import TemporaryFile
from typing import IO


class OrderedOutput:
    """Those that are early wait on disk. What the target held stays until the first is written."""

    def __init__(self, target: IO[bytes], numbers: Iterable[int]) -> None:
        self._target, self._due = target, deque(numbers)
        self._replaces = stat.S_ISREG(os.fstat(target.fileno()).st_mode)
        self._spool = TemporaryFile()  # noqa: SIM115
        self._early: dict[int, tuple[int, int]] = {}  # by number: offset and size

    def add(self, number: int, result: bytes) -> None:
        self._early[number] = self._spool.seek(0, io.SEEK_END), self._spool.write(result)
        while self._due and self._due[0] in self._early:
            self._write(self._due.popleft())

    def close(self) -> None:
        """After an interruption, all that was answered is still written."""
        with self._spool:
            for number in sorted(self._early):
                self._write(number)

    def _write(self, number: int) -> None:
        if self._replaces:
            self._target.truncate(0)
            self._replaces = False
        offset, size = self._early.pop(number)
        self._spool.seek(offset)
        self._target.write(self._spool.read(size))
        self._target.flush()

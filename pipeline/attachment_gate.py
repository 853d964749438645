"""Bounds how many requests read their files and sounds at once."""

import asyncio
from weakref import WeakValueDictionary

from tokenlane.pipeline.share import Share

_AT_ONCE = 8  # Each holds a thread and its files' bytes, and may wait long for a transcript.


class AttachmentGate:
    """Each tenant has places of its own, and others for its batches."""

    def __init__(self) -> None:
        self._places = WeakValueDictionary[tuple[str, bool], asyncio.Semaphore]()

    def of(self, share: Share) -> asyncio.Semaphore:
        key = share.tenant, share.background
        return self._places.setdefault(key, asyncio.Semaphore(_AT_ONCE))

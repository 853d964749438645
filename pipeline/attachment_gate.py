"""Bounds how many requests read their files and sounds at once."""

import asyncio
from collections.abc import Iterable
from weakref import WeakValueDictionary

from tokenlane.pipeline.attachment import Attachment
from tokenlane.pipeline.image import ImagePart
from tokenlane.pipeline.pacing import give_way
from tokenlane.pipeline.request import InputRequest, Part
from tokenlane.pipeline.share import Share

_AT_ONCE = 8  # Each holds a thread and its files' bytes, and may wait long for a transcript.
_PARTS_AT_ONCE = 10_000


class AttachmentGate:
    """Each tenant has places of its own, and others for its batches."""

    def __init__(self) -> None:
        self._places = WeakValueDictionary[tuple[str, bool], asyncio.Semaphore]()

    def of(self, share: Share) -> asyncio.Semaphore:
        key = share.tenant, share.background
        return self._places.setdefault(key, asyncio.Semaphore(_AT_ONCE))


def needs_reading(part: Part) -> bool:
    return isinstance(part, Attachment) or (isinstance(part, ImagePart) and not part.url)


async def have_attachments(requests: Iterable[InputRequest]) -> bool:
    for request in requests:
        parts = request.parts()
        for start in range(0, len(parts), _PARTS_AT_ONCE):
            if any(map(needs_reading, parts[start : start + _PARTS_AT_ONCE])):
                return True
            await give_way()
    return False

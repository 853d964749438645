"""Past reasoning that a client keeps among the parts of an assistant message."""

import logging
from collections.abc import Iterator
from typing import Any

from tokenlane.apis.openai.common.content import read_part
from tokenlane.pipeline.request import Part

logger = logging.getLogger(__name__)

_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_text")
_TEXT_KEYS = ("thinking", "reasoning", "text", "content", "summary")  # The first with any wins.


def read_answer(parts: list[Any], at: str, reasoning: str | None) -> tuple[list[Part], str | None]:
    """Its content, and its reasoning. Some clients also send the same in a `reasoning` field."""
    content, thoughts = [], []
    for index, part in enumerate(parts):
        if not (isinstance(part, dict) and part.get("type") in _TYPES):
            content.append(read_part(part, f"{at}[{index}]"))
        elif thought := "".join(_texts(part)):
            thoughts.append(thought)
        elif part["type"] == "redacted_thinking":
            logger.warning("Skipped reasoning that was encrypted by another server")
    both = dict.fromkeys(filter(None, (reasoning, "\n".join(thoughts))))
    return content, "\n".join(both) or None


def _texts(value: Any) -> Iterator[str]:
    """Mistral's `thinking` is itself a list of parts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, dict):
        yield from _texts(next(filter(None, map(value.get, _TEXT_KEYS)), None))

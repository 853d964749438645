"""The `signature` of a thinking block. Where the thinking is not shown, it holds the thinking."""

import base64
import logging
from hashlib import sha256

from tokenlane.apis.openai.responses.sealing import Sealer

logger = logging.getLogger(__name__)

_KIND = "thinking"


def sign(thinking: str, sealer: Sealer | None) -> str:
    """With no sealer it is only a digest, since clients drop a block that has no signature."""
    if sealer:
        return sealer.seal(_KIND, thinking)
    return base64.b64encode(sha256(thinking.encode()).digest()).decode()


def recover(signature: str, sealer: Sealer) -> str:
    """Empty if this server did not seal it."""
    thinking: str | None = sealer.open(_KIND, signature)
    if thinking is None:
        logger.warning("Skipped reasoning that was encrypted by another server")
    return thinking or ""

"""Encrypts what a client carries for us: reasoning, and compacted conversations."""

import base64
import secrets
from hashlib import sha256
from typing import Any

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_PREFIX = "tl1."
_NONCE_BYTES = 12


class Sealer:
    """Seals with its first key, and opens with any of them."""

    def __init__(self, *keys: bytes) -> None:
        self._ciphers = [AESGCM(sha256(key).digest()) for key in keys]

    def seal(self, kind: str, value: Any) -> str:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        sealed = self._ciphers[0].encrypt(nonce, msgspec.json.encode(value), kind.encode())
        return _PREFIX + base64.urlsafe_b64encode(nonce + sealed).decode()

    def open(self, kind: str, text: str) -> Any:
        """None if it is not ours, or was changed."""
        for cipher in self._ciphers if text.startswith(_PREFIX) else ():
            try:
                data = base64.urlsafe_b64decode(text.removeprefix(_PREFIX))
                plain = cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], kind.encode())
            except (InvalidTag, ValueError):
                continue
            return msgspec.json.decode(plain)
        return None

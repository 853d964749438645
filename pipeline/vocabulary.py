"""The bytes behind token ids."""

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """Gives each token's bytes, so that text can be decoded in constant time per token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = {i: t.content for i, t in tokenizer.get_added_tokens_decoder().items()}
        self.special_ids = frozenset(
            i for i, token in tokenizer.get_added_tokens_decoder().items() if token.special
        )
        state = msgspec.json.decode(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        self._decoders = {decoder.get("type"): decoder for decoder in _flatten(state)}
        self._byte_of = _byte_level_alphabet()
        self._known: dict[int, bytes] = {}

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. Empty for a model's padding rows."""
        if (known := self._known.get(token_id)) is None:
            known = self._known[token_id] = self._spell(token_id)
        return known

    def token_text(self, token_id: int) -> str:
        """The token as logprobs show it: a part of a character is written as byte escapes."""
        data = self.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def opening_bytes(self, token_id: int) -> bytes:
        """What the token adds at the start of a text, where SentencePiece drops one space."""
        data = self.token_bytes(token_id)
        if data.startswith(b" ") and not self.decode([token_id]).startswith(" "):
            return data[1:]
        return data

    def pieces(self, token_ids: Iterable[int]) -> list[str]:
        """Each token's text. A character that spans tokens goes to the last of them."""
        return list(self.iter_pieces(token_ids))

    def iter_pieces(self, token_ids: Iterable[int]) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return (decoder.decode(self.token_bytes(token_id)) for token_id in token_ids)

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self._tokenizer.decode_batch([list(token_ids)], skip_special_tokens)[0]
        return text

    def _spell(self, token_id: int) -> bytes:
        piece: str | None = self._tokenizer.id_to_token(token_id)
        if piece is None:
            return b""
        if token_id in self.special_ids:
            return self._added[token_id].encode()
        if "ByteLevel" in self._decoders:
            if token_id in self._added or not all(c in self._byte_of for c in piece):
                return self._added.get(token_id, piece).encode()
            return bytes(self._byte_of[character] for character in piece)
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if "BPEDecoder" in self._decoders:
            return piece.replace(self._decoders["BPEDecoder"]["suffix"], " ").encode()
        if self._tokenizer.decoder is None:
            return f" {piece}".encode()
        # Decoders treat a text's first token specially, so put another before it.
        text: str = self._tokenizer.decoder.decode(["a", piece])
        return text[1:].encode()


def _flatten(decoder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield decoder
    for inner in decoder.get("decoders", ()):
        yield from _flatten(inner)


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)).difference(printable))
    return {chr(byte): byte for byte in printable} | {
        chr(256 + place): byte for place, byte in enumerate(others)
    }

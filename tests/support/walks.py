"""Exploring a request's grammar over a vocabulary of single bytes, with no model."""

import numpy as np
import xgrammar

from tokenlane.engine.grammar.compilation.lowering import compile_grammar
from tokenlane.engine.grammar.worker.cues import ToolCues

END = 256
_BYTES = xgrammar.TokenizerInfo([bytes([b]) for b in range(256)] + [b""], stop_token_ids=[END])
_WEIGHTS = np.array([1.0 if 32 <= byte < 127 else 0.05 for byte in range(256)] + [60.0])
_WEIGHTS[list(b"\"'}]),<\\\n")] = 8
# xgrammar allows ill-formed UTF-8 after these, which the server would decode as U+FFFD.
_WEIGHTS[[0xC0, 0xC1, 0xE0, 0xED, 0xF0, *range(0xF4, 256)]] = 0


def accepts_deferred(request, text):
    """As the engine would: with a grammar that gains each tool at its cue. Also gives those."""
    tools, data = request.constraint.tools, text.encode()
    cues, chosen = ToolCues(tools.cues(), [bytes([byte]) for byte in range(256)]), {}
    matcher = xgrammar.GrammarMatcher(compile_grammar(tools.whole({}), _BYTES))
    for place, byte in enumerate(data):
        if not matcher.accept_token(byte):
            return False, chosen.keys()
        if cues.feed(byte):
            chosen |= dict.fromkeys(cues.wanted, 0)
            matcher = xgrammar.GrammarMatcher(compile_grammar(tools.whole(chosen), _BYTES))
            assert matcher.accept_string(data[: place + 1])
    return matcher.accept_token(END), chosen.keys()


class Walker:
    def __init__(self, request, level=0):
        constraint = request.constraint
        self._compiled = compile_grammar(
            constraint.grammars[level], _BYTES, compact_json=constraint.compact_json
        )

    def accepts(self, text):
        matcher = xgrammar.GrammarMatcher(self._compiled)
        return matcher.accept_string(text) and matcher.accept_token(END)

    def walk(self, rng, start="", escapes=()):
        """A random text that it allows, or None if that runs long. `escapes` end free text."""
        matcher, mask = (
            xgrammar.GrammarMatcher(self._compiled),
            xgrammar.allocate_token_bitmask(1, END + 1),
        )
        assert matcher.accept_string(start)
        data = bytearray(start.encode())
        while len(data) < 3000:
            matcher.fill_next_token_bitmask(mask)
            allowed = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")[: END + 1]
            assert allowed.any(), f"a dead end after {data}"
            if escapes and allowed[1] and rng.random() < 0.2:
                escape = rng.choice(escapes)
                data += escape.encode() if matcher.accept_string(escape) else b""
                continue
            (byte,) = rng.choices(range(END + 1), (allowed * _WEIGHTS).tolist())
            assert matcher.accept_token(byte)
            if byte == END:
                return data.decode(errors="replace")
            data.append(byte)
        return None

    def walks(self, rng, count, **options):
        texts = [text for _ in range(count) if (text := self.walk(rng, **options)) is not None]
        assert len(texts) >= count / 2
        return texts

"""Whether token ids mean the same to an engine as to us."""

from collections.abc import Sequence

from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.model import ModelInfo

_PROSE = "The ferry's 12 lanterns; def f(x): return x_1 + 3.50 — naïve Größe, привет, 你好, 🙂"


class TokenizerCheck:
    """A text for both sides to encode, with each control token that prompts and parsers use."""

    def __init__(self, model: ModelInfo) -> None:
        self._model, templates = model, "".join(model.chat_templates.values())
        used = {*model.end_token_ids, *model.marker_tokens.values()}
        self._controls = {
            token_id: token.content
            for token_id, token in model.tokenizer.get_added_tokens_decoder().items()
            if token_id in used or (token.special and token.content in templates)
        }
        self.text = _PROSE + "".join(self._controls.values())
        self.token_ids: list[int] = model.tokenizer.encode(self.text, add_special_tokens=False).ids

    def compare(self, theirs: Sequence[int]) -> None:
        """Only ids travel, so it does no harm if the engine would split a text elsewhere."""
        if self._spelling(theirs) != self._spelling(self.token_ids):
            cause = f"it encodes a sample as {list(theirs[:6])}…, and ours as {self.token_ids[:6]}…"
            if list(theirs[:6]) == self.token_ids[:6]:
                cause = "some of its ids stand for other tokens"
        elif lacking := self._controls.keys() & set(self.token_ids) - set(theirs):
            cause = f"it does not know `{self._controls[min(lacking)]}` as token {min(lacking)}"
        else:
            return
        raise ConfigError(
            f"its tokenizer is not that of `{self._model.source}`: {cause}. "
            "`source` must name the model that the engine runs"
        )

    def _spelling(self, token_ids: Sequence[int]) -> bytes:
        """Without spaces, which SentencePiece adds in different places."""
        spell, size = self._model.vocabulary.token_bytes, self._model.vocab_size
        return b"".join(spell(i) if 0 <= i < size else b"?" for i in token_ids).replace(b" ", b"")

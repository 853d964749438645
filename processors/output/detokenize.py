"""Tokens to text."""

import codecs
from collections.abc import Iterable

from tokenlane.pipeline.events import Event, FinishReason, Text, Token
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import Options, OutputProcessor, OutputStage, OutputStream
from tokenlane.pipeline.request import Chat, InputRequest
from tokenlane.pipeline.vocabulary import Vocabulary


class Detokenize(OutputProcessor):
    """Decodes tokens as they come. A character that spans tokens arrives whole."""

    stage = OutputStage.DETOKENIZE
    inline = True

    def __init__(self, options: Options, model: ModelInfo) -> None:
        super().__init__(options, model)
        # The parsers that follow need their markers, special or not.
        self._skipped_in_chats = model.vocabulary.special_ids - set(model.marker_tokens.values())

    def open(self, request: InputRequest) -> OutputStream:
        vocabulary, skipped = self.model.vocabulary, frozenset[int]()
        if request.output.skip_special_tokens:
            is_chat = isinstance(request.payload, Chat)
            skipped = self._skipped_in_chats if is_chat else vocabulary.special_ids
        return _Decoding(vocabulary, skipped, request)


class _Decoding(OutputStream):
    """Holds back bytes until they make whole characters."""

    def __init__(
        self, vocabulary: Vocabulary, skipped: frozenset[int], request: InputRequest
    ) -> None:
        self._vocabulary = vocabulary
        self._skipped = skipped
        payload = request.payload
        begins_turn = isinstance(payload, Chat) and not payload.continue_final_message
        self._opening = begins_turn and not request.output.format  # A grammar saw its first space.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # A prompt given as ids may end inside a character, which the reply then completes.
        self._decoder.decode(b"".join(map(vocabulary.token_bytes, (request.token_ids or [])[-3:])))
        self._holds_prompt = self._holding()
        self._tokens: list[Token] = []
        self._between_characters = False  # and past the first

    def feed(self, event: Event) -> Iterable[Event]:
        if not isinstance(event, Token):
            return (event,)
        plain = self._between_characters and event.id not in self._skipped
        if plain and (data := self._vocabulary.token_bytes(event.id)).isascii():
            return (Text(data.decode(), (event,)),)
        self._tokens.append(event)
        text = "" if event.id in self._skipped else self._decode(event.id)
        holding = self._holding()
        self._between_characters = not (holding or self._opening)
        return () if not text and holding else (self._emit(text),)

    def flush(self, reason: FinishReason) -> Iterable[Event]:
        text = "" if self._holds_prompt else self._decoder.decode(b"", final=True)
        return (self._emit(text),) if text or self._tokens else ()

    def _decode(self, token_id: int) -> str:
        spell = self._vocabulary.opening_bytes if self._opening else self._vocabulary.token_bytes
        data, self._opening = spell(token_id), False
        if self._holds_prompt and data:
            self._holds_prompt = False
            if data[0] & 0xC0 != 0x80:  # The model left the prompt's character unfinished.
                self._decoder.reset()
        return self._decoder.decode(data)

    def _holding(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def _emit(self, text: str) -> Text:
        tokens, self._tokens = tuple(self._tokens), []
        return Text(text, tokens)

"""The tokenize step."""

import re
import secrets

from tokenizers import AddedToken, Tokenizer

from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.heavy_work import work_on
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.request import Completion, Embedding, InputRequest
from tokenlane.pipeline.sizes import parse_size
from tokenlane.processors.text.matching import any_of
from tokenlane.processors.tokenization.control_tokens import control_tokens
from tokenlane.processors.tokenization.oversize import overflowing_part, refuse_oversize
from tokenlane.processors.tokenization.token_cache import Piece, PromptSplitter, TokenCache


class TokenizeOptions(Options, frozen=True):
    cache_memory: int | str = "128MiB"


class Tokenize(InputProcessor):
    """Encodes the prompt. A chat gets only its template's BOS; a raw prompt gets the usual one."""

    stage = InputStage.TOKENIZE
    options_type = TokenizeOptions

    def __init__(self, options: TokenizeOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._ids = control_tokens(model)
        self._control_ids = frozenset(self._ids.values())
        self._pattern = re.compile(any_of(self._ids))
        self._strict = _StrictEncoder(model.tokenizer, self._ids)
        self._opening, self._closing = _added_around(model.tokenizer)
        self._splitter = PromptSplitter(model.tokenizer, self._ids)
        self._cache = TokenCache(parse_size(options.cache_memory, "cache_memory"))

    def process(self, request: InputRequest) -> None:
        prompt = request.prompt
        if prompt is None:  # It came as ids.
            return
        if isinstance(request.payload, Embedding):
            self._encode_whole(request, request.payload)
            return
        tokenizer, payload = self.model.tokenizer, request.payload
        refuse_oversize(tokenizer, [span.text for span in prompt.spans], request)
        with work_on(request):
            pieces = self._splitter.cut(prompt.spans)
            ids = self._cache.encode(request.cache_salt, pieces, self._encode_pieces)
        if isinstance(payload, Completion) and payload.add_special_tokens:
            ids = [*self._opening, *ids, *self._closing]
        if request.images and ids.count(self.model.image_token_id or -1) != len(request.images):
            raise RequestError(
                "The chat template does not give each image its place.", param="messages"
            )
        request.token_ids = ids

    def _encode_pieces(self, pieces: list[Piece]) -> list[list[int]]:
        texts = ["".join([span.text for span in piece]) for piece in pieces]
        encoded = _encode(self.model.tokenizer, texts)
        return [
            ids if self._only_trusted(piece, ids) else self._strict.encode(piece, self._pattern)
            for piece, ids in zip(pieces, encoded, strict=True)
        ]

    def _encode_whole(self, request: InputRequest, given: Embedding) -> None:
        """Truncation cuts each text on its tokenizer's side, as in transformers."""
        tokenizer, cuts_start = self.model.tokenizer, self.model.truncates_left
        texts = [str(request.prompt), *([given.pair] if given.pair else [])]
        if limit := given.limit(self.model.context_length):
            texts = [overflowing_part(tokenizer, x, limit, from_end=cuts_start) or x for x in texts]
        else:
            refuse_oversize(tokenizer, texts, request)
        parts = tokenizer.encode_batch(texts, add_special_tokens=False)
        if limit:
            room = max(limit - tokenizer.num_special_tokens_to_add(bool(given.pair)), len(parts))
            # The shorter text may have half of the room, and the longer gets the rest.
            for left, part in zip(range(len(parts), 0, -1), sorted(parts, key=len), strict=True):
                part.truncate(room // left, direction="left" if cuts_start else "right")
                room -= len(part)
        encoding = tokenizer.post_process(parts[0], parts[1] if given.pair else None)
        request.token_ids = encoding.ids
        request.type_ids = encoding.type_ids if self.model.takes_type_ids else []

    def _only_trusted(self, piece: Piece, ids: list[int]) -> bool:
        """Judged by the ids, since a normalizer can make a control token out of other text."""
        if all(span.trusted for span in piece):
            return True
        return list(filter(self._control_ids.__contains__, ids)) == [
            self._ids[token]
            for span in piece
            if span.trusted
            for token in self._pattern.findall(span.text)
        ]


def _added_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before a text, and after it."""
    sample = tokenizer.encode("a")
    own = [place for place, text in enumerate(sample.sequence_ids) if text is not None]
    return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    # Unlike `encode`, this releases the GIL.
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


class _StrictEncoder:
    """A twin of the tokenizer that knows the control tokens only under secret names.

    A whole piece is still encoded at once, so text around a typed marker merges as usual.
    """

    def __init__(self, original: Tokenizer, control_ids: dict[str, int]) -> None:
        self._twin = twin = Tokenizer(original.model)  # The vocabulary is shared, not copied.
        if original.normalizer:
            twin.normalizer = original.normalizer
        if original.pre_tokenizer:
            twin.pre_tokenizer = original.pre_tokenizer
        secret = secrets.token_hex(8)
        self._aliases = {text: f"<{secret}-{number}>" for text, number in control_ids.items()}
        added = original.get_added_tokens_decoder()
        renamed = {
            token_id: AddedToken(
                self._aliases.get(token.content, token.content),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in added.items()
        }
        twin.add_tokens(list(renamed.values()))
        self._real_ids = {twin.token_to_id(t.content): [real] for real, t in renamed.items()}
        # A vocabulary that lists a control token among its pieces can reach it from plain text.
        unknown = getattr(original.model, "unk_token", None)
        for text, token_id in control_ids.items():
            if original.model.token_to_id(text) == token_id and text not in (unknown, "<unk>"):
                spelled = [piece.id for letter in text for piece in twin.model.tokenize(letter)]
                self._real_ids[token_id] = spelled

    def encode(self, piece: Piece, control: re.Pattern[str]) -> list[int]:
        text = "".join(
            control.sub(lambda token: self._aliases[token[0]], span.text)
            if span.trusted
            else span.text
            for span in piece
        )
        return [
            real
            for own in _encode(self._twin, [text])[0]
            for real in self._real_ids.get(own, (own,))
        ]

"""A tokenizer from a SentencePiece file, with the ids that the `sentencepiece` library gives.

transformers would rebuild it by the model's class, whatever the file says of its kind and rules.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

_SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = range(1, 5)  # a piece's `type`
_UNIGRAM, _BPE = 1, 2
_NEVER = -1e4  # the score of a piece that text must not be cut into
_FLAGS = ("lstrip", "rstrip", "single_word", "special")


def read_sentencepiece(file: Path) -> Any:
    """Its `ModelProto`. None if it is no such file, or of a kind that is not built here."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    generated: Any = sentencepiece_model_pb2  # Its classes are made on import.
    with suppress(DecodeError):  # tiktoken's files have the same name.
        proto = generated.ModelProto.FromString(file.read_bytes())
        spec = proto.trainer_spec
        if spec.model_type in (_UNIGRAM, _BPE) and not spec.treat_whitespace_as_suffix:
            return proto if proto.pieces else None
    return None


def build_tokenizer(
    proto: Any, config: Mapping[str, Any], added: Mapping[str, int]
) -> tuple[Tokenizer, dict[str, Any]]:
    """With its special tokens by name. `added` holds the ids of tokens beyond the file's."""
    tokenizer = Tokenizer(_model(proto))
    _set_rules(tokenizer, proto, config)
    named = _special_tokens(proto, config)
    listed = {int(i): token for i, token in config.get("added_tokens_decoder", {}).items()}
    listed = {i: {"content": text} for text, i in added.items()} | listed
    special = {piece.piece for piece in proto.pieces if piece.type in (_UNKNOWN, _CONTROL)}
    special |= {*named.values(), *map(_content, config.get("additional_special_tokens") or ())}
    for text in special:
        if (token_id := tokenizer.token_to_id(text)) is not None:
            listed.setdefault(token_id, {"content": text})
    for token_id, token in sorted(listed.items()):
        text, flags = token["content"], {x: token[x] for x in _FLAGS if x in token}
        flags["special"] = text in special or flags.get("special", False)
        tokenizer.add_tokens([AddedToken(text, normalized=False, **flags)])
        if tokenizer.token_to_id(text) != token_id:
            raise ValueError(f"the added token `{text}` cannot have the id {token_id}")
    named = {name: text for name, text in named.items() if tokenizer.token_to_id(text) is not None}
    _set_ends(tokenizer, named, config)
    return tokenizer, named


def _model(proto: Any) -> models.Model:
    pieces, fallback = proto.pieces, proto.trainer_spec.byte_fallback
    unknown = next(i for i, piece in enumerate(pieces) if piece.type == _UNKNOWN)
    if proto.trainer_spec.model_type == _UNIGRAM:
        scored = [
            (x.piece, x.score if x.type in (_NORMAL, _USER_DEFINED) else _NEVER) for x in pieces
        ]
        return models.Unigram(scored, unknown, fallback)
    # It has no list of merges, but joins the neighbours that make the piece of the highest score.
    scores = {piece.piece: piece.score for piece in pieces if piece.type == _NORMAL}
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in scores and text[cut:] in scores
    ]
    return models.BPE(
        {piece.piece: token_id for token_id, piece in enumerate(pieces)},
        merges,
        unk_token=pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=fallback,
        ignore_merges=any(piece.type == _USER_DEFINED for piece in pieces),
    )


def _set_rules(tokenizer: Tokenizer, proto: Any, config: Mapping[str, Any]) -> None:
    spec = proto.normalizer_spec
    steps: list[normalizers.Normalizer] = []
    splits: list[pre_tokenizers.PreTokenizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    steps.append(normalizers.Replace(" ", _SPACE))
    if spec.add_dummy_prefix and config.get("legacy") is False and len(steps) == 1:
        # Only the start of the whole text gets a space, even if it has one already.
        splits += [
            pre_tokenizers.Metaspace(" ", "first", split=False),
            pre_tokenizers.Metaspace(_SPACE, "never", split=False),
        ]
    elif spec.add_dummy_prefix:  # So does the text after each special token.
        steps.append(normalizers.Prepend(_SPACE))
    if whole := [piece.piece for piece in proto.pieces if piece.type == _USER_DEFINED]:
        spelled = ("".join(rf"\x{{{ord(c):x}}}" for c in x) for x in sorted(whole, key=len)[::-1])
        splits.append(pre_tokenizers.Split(Regex("|".join(spelled)), "isolated"))
    tokenizer.normalizer = normalizers.Sequence(steps)
    if splits:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    back = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(
        back + [decoders.Strip(" ", 1, 0)] * spec.add_dummy_prefix
    )


def _special_tokens(proto: Any, config: Mapping[str, Any]) -> dict[str, str]:
    named = {}
    for role in ("bos", "eos", "unk", "pad"):
        token_id = getattr(proto.trainer_spec, f"{role}_id")
        own = proto.pieces[token_id].piece if 0 <= token_id < len(proto.pieces) else None
        if text := _content(config.get(f"{role}_token", own)):
            named[f"{role}_token"] = text
    return named


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _set_ends(tokenizer: Tokenizer, named: Mapping[str, str], config: Mapping[str, Any]) -> None:
    """A text begins with BOS unless the configuration says otherwise, as in Llama."""
    before = ["bos_token"] * bool(config.get("add_bos_token", True) and "bos_token" in named)
    after = ["eos_token"] * bool(config.get("add_eos_token") and "eos_token" in named)
    tokenizer.post_processor = TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B:1", *after],
        special_tokens=[
            {"id": name, "ids": [tokenizer.token_to_id(named[name])], "tokens": [named[name]]}
            for name in (*before, *after)
        ],
    )

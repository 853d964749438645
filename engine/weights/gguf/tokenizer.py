"""A GGUF file's vocabulary as a tokenizer that gives llama.cpp's ids."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from tokenlane.pipeline.errors import ConfigError


class _Splitting(NamedTuple):
    """A file gives only the name of its pre-tokenizer."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # A piece that is a token is not merged up to it.
    adds_bos: bool = False  # unless the file says otherwise


_ENDING, _LEAD = r"'s|'t|'re|'ve|'m|'ll|'d", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_ENDING}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2 = (
    rf"(?i:{_ENDING})|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
)
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_QWEN35 = (
    rf"(?i:{_ENDING})|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+(?i:{_ENDING})?|{_LEAD}{_UPPER}+{_LOWER}*(?i:{_ENDING})?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_SPLITTINGS = {
    "qwen35": _Splitting((_QWEN35,)),
    "gpt-4o": _Splitting((_GPT4O,)),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"), _Splitting((_LLAMA3,), True, True)
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _Splitting((_LLAMA3,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting((_QWEN2,))),
    **dict.fromkeys(("smollm", "refact", "starcoder"), _Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(("gpt-2", "olmo"), _Splitting((_GPT2,))),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting((_TEKKEN,), True, True)),
}
# A file names one end token, but its model may end a turn with another.
_ENDS = {
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>",
    "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>",
}  # fmt: skip
_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")  # Phi-3's other added tokens eat those after them.
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)


def build_tokenizer(own: Mapping[str, Any], architecture: str = "") -> Tokenizer:
    """From the keys under `tokenizer.ggml.`."""
    tokens: list[str] = own["tokens"]
    if own["model"] == "llama":
        tokenizer, adds_bos = _sentencepiece(own), True
    elif own["model"] == "gemma4":
        tokenizer, adds_bos = _over_characters(own, _merges(own), prefixed=False), True
    elif own["model"] != "gpt2":
        raise ConfigError(f"its kind of tokenizer, `{own['model']}`, is not known")
    elif splitting := _SPLITTINGS.get(own.get("pre", "")):
        tokenizer, adds_bos = _byte_level(own, splitting), splitting.adds_bos
    else:
        raise ConfigError(f"its pre-tokenizer `{own.get('pre', 'default')}` is not known")
    strips = architecture == "phi3" and own["model"] == "llama"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind in _SPECIAL,
                normalized=False,
                rstrip=strips and token not in _KEEP_SPACES,
            )
            for token, kind in zip(tokens, own["token_type"], strict=True)
            if kind in (*_SPECIAL, TokenType.USER_DEFINED)
        ]
    )
    if own.get("add_bos_token", adds_bos) or own["model"] == "gemma4":  # Its early files say no.
        first = own.get("bos_token_id", 1)
        bos = {"id": "BOS", "ids": [first], "tokens": [tokens[first]]}
        tokenizer.post_processor = TemplateProcessing(single="BOS $A", special_tokens=[bos])
    return tokenizer


def end_token_ids(own: Mapping[str, Any]) -> list[int]:
    named = [own[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in own]
    found = _ENDS.intersection(own["tokens"])
    if {"<|return|>", "<|call|>"} <= found:  # In Harmony it ends one message of several.
        found.discard("<|end|>")
    return sorted({*named, *(i for i, token in enumerate(own["tokens"]) if token in found)})


def _merges(own: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in own["merges"]]


def _byte_level(own: Mapping[str, Any], splitting: _Splitting) -> Tokenizer:
    tokenizer = Tokenizer(BPE(_ids(own), _merges(own), ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(own: Mapping[str, Any]) -> Tokenizer:
    """It has no merges, but joins the neighbours that make the token of the highest score."""
    ids, scores = _ids(own), own["scores"]
    ranked = sorted(
        (-scores[token_id], token_id, ids[token[:cut]], token[:cut], token[cut:])
        for token, token_id in ids.items()
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    )
    merges = [each[3:] for each in ranked]
    return _over_characters(own, merges, prefixed=own.get("add_space_prefix", True))


def _over_characters(
    own: Mapping[str, Any], merges: Sequence[tuple[str, str]], *, prefixed: bool
) -> Tokenizer:
    tokenizer = Tokenizer(BPE(_ids(own), merges, byte_fallback=True))
    spaces = [normalizers.Prepend("▁")] * prefixed + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    back = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(back + [decoders.Strip(" ", 1, 0)] * prefixed)
    return tokenizer


def _ids(own: Mapping[str, Any]) -> dict[str, int]:
    return {token: token_id for token_id, token in enumerate(own["tokens"])}

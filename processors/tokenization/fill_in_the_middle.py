"""The fill-in-the-middle format that a vocabulary's tokens point to."""

from typing import NamedTuple

from tokenizers import Tokenizer

from tokenlane.pipeline.model import ModelInfo


class _Family(NamedTuple):
    """Its markers go before the prefix, the suffix and the middle."""

    prefix: str
    suffix: str
    middle: str | None  # None: the suffix comes first, and the middle continues the prefix
    spaced: bool = False  # SentencePiece's leading space belongs before the prefix


_FAMILIES = (
    _Family("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Family("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Family("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Family("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    _Family("<|fim_begin|>", "<|fim_hole|>", "<|fim_end|>"),
    _Family("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Family("▁<PRE>", "▁<SUF>", "▁<MID>", spaced=True),  # CodeLlama
    _Family("<PRE>", "<SUF>", "<MID>", spaced=True),
    _Family("[PREFIX]", "[SUFFIX]", None, spaced=True),  # Codestral
)
# An instruction-tuned model often names none of these as its end token.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<eos>", "</s>"),
    *("▁<EOT>", "<EOT>", "<|EOT|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>", "<repo_name>"),
)


def fim_template(model: ModelInfo) -> str | None:
    """With `{prefix}` and `{suffix}`."""
    tokenizer = model.tokenizer
    for family in _FAMILIES:
        markers = [marker for marker in family[:3] if isinstance(marker, str)]
        if len(ids := _ids(model, markers)) == len(markers):
            for template in _spellings(family, tokenizer):
                encoded = tokenizer.encode(template, add_special_tokens=False).ids
                if ids.issubset(encoded) and encoded[0] in ids:
                    return template
            if ids.issubset(encoded):  # After SentencePiece's leading space.
                return template
    return None


def fim_end_ids(model: ModelInfo, template: str) -> frozenset[int]:
    """The tokens that end a middle. A marker of the template would begin another."""
    markers = (x for family in _FAMILIES for x in family[:3] if isinstance(x, str))
    return _ids(model, [*_ENDS, *(x for x in markers if x.lstrip("▁") in template)])


def _ids(model: ModelInfo, texts: list[str]) -> frozenset[int]:
    ids = map(model.tokenizer.token_to_id, texts)
    return frozenset(i for i in ids if i is not None and i < model.vocab_size)


def _spellings(family: _Family, tokenizer: Tokenizer) -> list[str]:
    """Tokenizers differ in how a marker that begins with a space is reached from text."""
    prefix, suffix, middle, spaced = family
    spaced = spaced and tokenizer.token_to_id("▁") is not None
    after = tokenizer.encode(f"{prefix}a", add_special_tokens=False).tokens[-1]
    space = " " if spaced and not after.startswith("▁") else ""
    if middle is None:
        return [f"{suffix}{{suffix}}{prefix}{space}{{prefix}}"]
    exact = f"{prefix}{space}{{prefix}}{suffix}{{suffix}}{middle}"
    return [exact, exact.replace("▁", " ").lstrip()] if prefix.startswith("▁") else [exact]

"""Chat templates that go by a name, for models that have none of their own."""

import re
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from tokenlane.pipeline.model import ModelInfo

# What ends a reply: the end of its turn, or the start of the next, which a base model may go on to.
_ENDS = {
    "chatml": ("<|im_end|>", "<|im_start|>"),
    "llama-2": ("</s>", "[INST]", " [INST]", "\n[INST]"),
    "llama-3": ("<|eot_id|>", "<|start_header_id|>"),
    "mistral": ("</s>", "[INST]", " [INST]", "\n[INST]"),
    "vicuna": ("</s>", " USER:", "\nUSER:", "\n\nUSER:"),
    "alpaca": ("</s>", "### Instruction:", "\n### Instruction:", "\n\n### Instruction:"),
}
NAMES = tuple(_ENDS)
_MARKER = re.compile(r"<\|\w+\|>")


def is_named(template: str, base: Path = Path()) -> bool:
    """A file of the same name wins."""
    return template in NAMES and not (base / template).is_file()


def with_named_template(model: ModelInfo, name: str) -> ModelInfo:
    source = files(__name__).joinpath(f"{name}.jinja").read_text("utf-8")
    bos = model.special_tokens.get("bos_token")
    # These formats say nothing of a BOS, so their models were trained with the tokenizer's own.
    if "bos_token" not in source and model.tokenizer.encode("a").tokens[:1] == [bos]:
        source = "{{- bos_token }}" + source
    tokenizer = _with_special(model.tokenizer, _MARKER.findall(source))
    added = {
        token.content: token_id
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
        if token_id < model.vocab_size
    }
    return replace(
        model,
        tokenizer=tokenizer,
        chat_templates={"default": source},
        end_token_ids=model.end_token_ids.union(added[x] for x in _ENDS[name] if x in added),
        end_strings=tuple(x for x in _ENDS[name] if x.strip() not in added),
    )


def _with_special(tokenizer: Tokenizer, markers: list[str]) -> Tokenizer:
    """A marker that is an ordinary piece could be typed by a user, or be encoded in parts."""
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    if pieces := [x for x in markers if x not in added and tokenizer.token_to_id(x) is not None]:
        tokenizer = Tokenizer.from_str(tokenizer.to_str())
        tokenizer.add_special_tokens([AddedToken(x, normalized=False) for x in pieces])
    return tokenizer

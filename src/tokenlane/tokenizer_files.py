"""Loads a model's tokenizer from whichever files it has."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenlane.engine.weights.gguf import is_gguf
from tokenlane.sentencepiece_files import build_tokenizer, read_sentencepiece


def load_tokenizer(folder: Path, trust_remote_code: bool, **options: Any) -> Any:
    """A tokenizer of transformers that has a `backend_tokenizer`. `options` amend its config."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if is_gguf(folder):  # The model's usual class would rebuild the tokenizer its own way.
        return PreTrainedTokenizerFast.from_pretrained(folder)
    pieces = folder / "tokenizer.model"
    alone = pieces.is_file() and not (folder / "tokenizer.json").is_file()
    if alone and (proto := read_sentencepiece(pieces)):
        config = read_json(folder / "tokenizer_config.json")
        config = read_json(folder / "special_tokens_map.json") | config | options
        tokenizer, named = build_tokenizer(proto, config, read_json(folder / "added_tokens.json"))
        own = folder / "chat_template.jinja"
        return PreTrainedTokenizerFast(
            tokenizer_object=tokenizer,
            chat_template=own.read_text("utf-8") if own.is_file() else config.get("chat_template"),
            model_max_length=config.get("model_max_length"),
            **named,
        )
    with suppress(
        ImportError
    ):  # Some classes want other libraries, though tokenizer.json would do.
        wrapper = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code, **options
        )
        if hasattr(wrapper, "backend_tokenizer"):
            return wrapper
    return PreTrainedTokenizerFast.from_pretrained(folder, **options)


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return json.loads(file.read_bytes()) if file.is_file() else {}

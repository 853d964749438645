"""Reads a model's configuration, tokenizer and templates. Never its weights."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from huggingface_hub import model_info, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from tokenizers import Tokenizer, normalizers

from tokenlane.engine.weights.foreign_files import refuse_foreign_files
from tokenlane.engine.weights.sentence_files import (
    SentenceFiles,
    check_modules,
    declared_task,
    read_sentence_files,
)
from tokenlane.named_templates import NAMES, is_named, with_named_template
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.model import ModelInfo, SamplingDefaults, Task
from tokenlane.tokenizer_files import load_tokenizer, read_json

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_TEXT_AND_IMAGE = ("clip", "siglip")
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length")
_WHISPER = "whisper"
_MULTILINGUAL_TOKENS = 51_865  # Whisper for English alone has fewer.
_HUB_SECONDS = 3
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet")
_ASSUMED_CONTEXT = 8192  # for models with no positions, such as Mamba


@contextmanager
def transformers_without_torch() -> Iterator[None]:
    """Reading a model's files needs no torch, which would be most of the time and the memory.

    transformers looks for it only once, so it is forgotten afterwards: a plugin that imports it
    later gets the whole library.
    """
    if {"torch", "transformers"} & sys.modules.keys():
        yield
        return
    logger = logging.getLogger("transformers")
    sys.modules["torch"] = None  # type: ignore[assignment]  # Python's mark for "not there"
    logger.addFilter(quiet := lambda record: "PyTorch" not in record.getMessage())
    try:
        yield
    finally:
        logger.removeFilter(quiet)
        logger.handlers.clear()
        for name in list(sys.modules):
            if name.partition(".")[0] in ("torch", "transformers"):
                del sys.modules[name]


def load_model_info(
    source: str,
    chat_template: str | None = None,
    context_length: int | None = None,
    task: Task | None = None,
    images: bool = True,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> ModelInfo:
    named = chat_template if chat_template and is_named(chat_template) else None
    template = None if chat_template is None or named else _read_template(Path(chat_template))
    folder = _locate(source, _SMALL_FILES + ["*.py"] * trust_remote_code, revision)
    # transformers amends some tokenizer.json files as it loads them, so only it gives its ids.
    from transformers import AutoConfig

    try:
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        config, task = whole.get_text_config(), task or _task(whole, folder)
        pools = task not in ("generate", "transcribe")
        sentence = read_sentence_files(folder, task) if pools else SentenceFiles()
        wrapper = load_tokenizer(folder, trust_remote_code, **sentence.tokenizer_options)
        tokenizer = wrapper.backend_tokenizer
        generation = read_json(folder / "generation_config.json")
        defaults = _sampling_defaults(generation)
        templates = template or _processor_template(folder) or wrapper.chat_template or {}
    except ConfigError as error:
        raise ConfigError(f"cannot serve the model `{source}`: {error}") from None
    except Exception as error:
        if "trust_remote_code" in str(error) and not trust_remote_code:
            message = (
                f"`{source}` needs its own Python code, which runs only with `trust_remote_code`"
            )
            raise ConfigError(message) from None
        refuse_foreign_files(source)
        _refuse_modules(source, folder)
        raise ConfigError(f"cannot read the model `{source}`: {_first_line(error)}") from error
    if tokenizer.get_vocab_size(with_added_tokens=False) <= len(wrapper.all_special_ids):
        # With no files to go by, transformers makes up an empty tokenizer.
        refuse_foreign_files(source)
        raise ConfigError(f"the model `{source}` has no tokenizer files")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if sentence.lowercase:
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    ends = generation.get("eos_token_id", getattr(config, "eos_token_id", None))
    ends = [*(ends if isinstance(ends, list) else [ends]), wrapper.eos_token_id]
    has_processor = any((folder / name).is_file() for name in _PROCESSOR_FILES)
    takes_images = images and has_processor and hasattr(whole, "vision_config")
    if takes_images and task != "generate" and whole.model_type not in _TEXT_AND_IMAGE:
        raise ConfigError(f"`{source}` cannot embed images exactly; set `images: false` on it")
    placeholder = getattr(whole, "boi_token_index", None) or getattr(whole, "image_token_id", None)
    limit = _context_length(config, context_length)
    if pools:
        limit = min(limit, sentence.max_length or int(wrapper.model_max_length))
    if task == "transcribe":
        limit = _whisper_context(source, whole, context_length)
    model = ModelInfo(
        source=source,
        folder=folder,
        context_length=context_length or limit,
        vocab_size=config.vocab_size,
        tokenizer=tokenizer,
        special_tokens=wrapper.special_tokens_map,
        chat_templates=templates if isinstance(templates, dict) else {"default": templates},
        end_token_ids=frozenset(i for i in ends if i is not None and 0 <= i < config.vocab_size),
        sampling_defaults=defaults,
        task=task,
        labels=tuple(x for _, x in sorted(whole.id2label.items())) if task == "classify" else (),
        languages=_languages(whole, generation, tokenizer) if task == "transcribe" else {},
        takes_images=takes_images,
        trust_remote_code=trust_remote_code,
        image_token_id=placeholder if takes_images else None,
        text_prefix=sentence.default_prompt,
        prompts=sentence.prompts,
        unpooled_tokens={} if sentence.pools_prompt else _prompt_lengths(sentence, wrapper),
        lowercase=sentence.lowercase,
        truncates_left=wrapper.truncation_side == "left",
        takes_type_ids="token_type_ids" in wrapper.model_input_names,
    )
    return with_named_template(model, named) if named else model


def _task(config: Any, folder: Path) -> Task:
    if config.model_type == _WHISPER:
        return "transcribe"
    if declared := declared_task(folder):
        return declared
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        return "rerank" if config.num_labels == 1 else "classify"
    has_no_head = architecture.endswith(("Model", "ForMaskedLM")) and "LMHead" not in architecture
    embeds = has_no_head or config.model_type in _TEXT_AND_IMAGE
    return "embed" if embeds else "generate"


def _whisper_context(source: str, config: Any, wanted: int | None) -> int:
    if config.model_type != _WHISPER:
        raise ConfigError(f"only Whisper models transcribe, and `{source}` is not one")
    if wanted not in (None, own := int(config.max_target_positions)):
        raise ConfigError(f"`context_length` is {wanted}, but that of `{source}` is fixed at {own}")
    return own


def _languages(config: Any, generation: dict[str, Any], tokenizer: Tokenizer) -> dict[str, str]:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    if not generation.get("is_multilingual", config.vocab_size >= _MULTILINGUAL_TOKENS):
        return {}
    return {code: name for code, name in LANGUAGES.items() if tokenizer.token_to_id(f"<|{code}|>")}


def _prompt_lengths(sentence: SentenceFiles, wrapper: Any) -> dict[str, int]:
    """As sentence-transformers counts: each prompt alone, less the special token that closes it."""
    encode = wrapper.backend_tokenizer.encode
    found = {text: encode(text).ids for text in sentence.prompts.values() if text}
    return {x: len(ids) - (ids[-1] in wrapper.all_special_ids) for x, ids in found.items() if ids}


def _locate(source: str, patterns: list[str], revision: str | None) -> Path:
    if (folder := Path(source)).exists() and revision:
        raise ConfigError(f"`revision` is for models on the hub, but `{source}` is on this machine")
    if not folder.is_dir() and (file := _gguf_file(source, revision)):
        from tokenlane.engine.weights.gguf.folder import described_folder

        return described_folder(file)
    if not folder.is_dir():
        if folder.exists():
            refuse_foreign_files(source)
        folder = from_hub(source, patterns, revision)
    if not (folder / "config.json").is_file():
        refuse_foreign_files(source)
        _refuse_modules(source, folder)
        raise ConfigError(f"`{source}` has no config.json, so it is not a transformers model")
    return folder


def _refuse_modules(source: str, folder: Path) -> None:
    """Some sentence-transformers models hold no transformer, which is the better thing to say."""
    try:
        check_modules(folder)
    except ConfigError as error:
        raise ConfigError(f"cannot serve the model `{source}`: {error}") from None


def from_hub(source: str, patterns: list[str], revision: str | None = None) -> Path:
    """For a source that is no folder."""
    try:
        return Path(_download(source, patterns, revision))
    except HFValidationError:
        raise ConfigError(f"`{source}` is neither a folder nor a hub id") from None
    except RevisionNotFoundError:
        raise ConfigError(f"on the hub, `{source}` has no revision `{revision}`") from None
    except Exception as error:
        raise ConfigError(f"`{source}` is not a folder, and {_hub_fault(error)}") from error


def _gguf_file(source: str, revision: str | None) -> Path | None:
    """A path, or `owner/repo:QUANT`, as llama.cpp names a file on the hub."""
    if source.lower().endswith(".gguf"):
        return Path(source)
    if Path(source).exists() or not (named := re.fullmatch(r"([\w.-]+/[\w.-]+):(\w+)", source)):
        return None
    repository, kind = named.groups()
    spellings = {kind, kind.upper(), kind.lower()}
    patterns = [f"*[-.]{each}{part}.gguf" for each in spellings for part in ("", "-0*-of-*")]
    folder = from_hub(repository, patterns, revision)
    files = sorted({file for pattern in patterns for file in folder.rglob(pattern)})
    # Not a vision tower, nor a later part of a split model.
    files = [x for x in files if not re.search(r"mmproj|-(?!00001)\d{5}-of-", x.name)]
    if len(files) != 1:
        found = ", ".join(f"`{file}`" for file in files) or "none"
        raise ConfigError(f"`{source}` must name one GGUF file, but it names {found}")
    return files[0]


def _download(source: str, patterns: list[str], revision: str | None) -> str:
    """A cached model starts even where the network swallows packets."""
    download = partial(snapshot_download, source, revision=revision, allow_patterns=patterns)
    try:
        cached = download(local_files_only=True)
    except OSError:
        cached = None
    try:
        model_info(source, revision=revision, timeout=_HUB_SECONDS if cached else 6 * _HUB_SECONDS)
        return download()
    except Exception:  # Which kinds mean a network fault depends on the hub library's version.
        if cached is None:
            raise
        return cached


def _hub_fault(error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return "on the hub it is gated: accept its terms there, and set HF_TOKEN"
    if isinstance(error, RepositoryNotFoundError):
        return "the hub has no such model; if it is private, set HF_TOKEN"
    if isinstance(error, HfHubHTTPError):
        return f"the hub does not give it: {_first_line(error)}"
    return f"it is not cached, and the hub cannot be reached: {_first_line(error)}"


def _read_template(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (FileNotFoundError, IsADirectoryError):
        names = ", ".join(f"`{name}`" for name in NAMES)
        message = f"cannot read the chat template {file}: it is neither a file nor one of {names}"
        raise ConfigError(message) from None
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read the chat template {file}: {error}") from None


def _processor_template(folder: Path) -> Any:
    """A vision model's tokenizer may have another one, which knows no images."""
    if (folder / "chat_template.jinja").is_file():
        return None
    return read_json(folder / "chat_template.json").get("chat_template")


def _sampling_defaults(generation: dict[str, Any]) -> SamplingDefaults:
    given = {name: value for name, value in generation.items() if value is not None}
    if given.get("do_sample") is False:
        given["temperature"] = 0.0
    return msgspec.convert(given, SamplingDefaults, strict=False)


def _context_length(config: Any, wanted: int | None) -> int:
    limits = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    limit: int | None = next((value for value in limits if value and value > 0), None)
    if wanted and limit and wanted > limit:
        raise ConfigError(f"`context_length` is {wanted}, but the model's own is {limit}")
    if limit and config.model_type in _POSITIONS_AFTER_PADDING:
        limit -= (config.pad_token_id or 0) + 1
    return wanted or limit or _ASSUMED_CONTEXT


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__

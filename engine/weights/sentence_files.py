"""What a model's sentence-transformers files say. Whatever we cannot follow is refused by name."""

from pathlib import Path, PurePath
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.model import Task

T = TypeVar("T")
_Count = Annotated[int, Meta(ge=1)]

_MODULES = ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout")
_KINDS: dict[str, tuple[Task, ...]] = {
    "SentenceTransformer": ("embed",),
    "CrossEncoder": ("rerank", "classify"),
}
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# The method that each transformer task calls on a text, and what it takes from the result.
_TEXT_OUTPUTS = {
    "feature-extraction": [
        ("forward", "last_hidden_state"),
        ("get_text_features", "pooler_output"),
    ],
    "sequence-classification": [("forward", "logits")],
}
# These are about speed and precision, which the executor's options settle.
_IDLE = {
    "trust_remote_code", "backend", "unpad_inputs", "attn_implementation", "dtype", "torch_dtype",
    "use_cache", "add_pooling_layer", "use_fast", "padding_side", "clean_up_tokenization_spaces",
}  # fmt: skip
_TOKENIZER_OPTIONS = {
    "add_bos_token", "add_eos_token", "add_prefix_space", "do_lower_case", "model_max_length",
}  # fmt: skip
_USUAL_TEXT_PROCESSING = {"padding": (True, "longest"), "truncation": (True, "longest_first")}


class Module(Struct):
    """An entry of modules.json."""

    type: str
    path: str = ""

    @property
    def name(self) -> str:
        """A class of the model's own keeps its whole name, since it may do anything."""
        own = not self.type.startswith("sentence_transformers.")
        return self.type if own else self.type.rpartition(".")[2]


class _Model(Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: _Count | None = None
    activation_fn: str | None = None


class _Method(Struct):
    method: str
    method_output_name: Any


class _Transformer(Struct):
    transformer_task: str | None = None
    max_seq_length: _Count | None = None
    do_lower_case: bool | None = None
    modality_config: dict[str, _Method] = {}
    module_output_name: str | None = None
    processing_kwargs: dict[str, dict[str, Any]] | None = None
    # Each of these has an older name too.
    processor_kwargs: dict[str, Any] = {}
    tokenizer_args: dict[str, Any] = {}
    model_kwargs: dict[str, Any] = {}
    model_args: dict[str, Any] = {}
    config_kwargs: dict[str, Any] = {}
    config_args: dict[str, Any] = {}


class SentenceFiles(Struct, frozen=True, kw_only=True):
    """The defaults stand for a model with no such files."""

    modules: tuple[Module, ...] = ()  # those after the transformer
    prompts: dict[str, str] = {}
    default_prompt: str = ""
    pools_prompt: bool = True
    truncate_dim: int | None = None
    activation: str | None = None  # of a cross-encoder's score
    max_length: int | None = None
    lowercase: bool = False
    tokenizer_options: dict[str, Any] = {}


def declared_task(folder: Path) -> Task | None:
    """None if no module follows the transformer. Then its own head decides."""
    if len(_modules(folder)) < 2:
        return None
    return "rerank" if _model(folder).model_type == "CrossEncoder" else "embed"


def check_modules(folder: Path) -> None:
    if (kind := _model(folder).model_type) not in _KINDS:
        raise unsupported(f"model type `{kind}`")
    for place, module in enumerate(_modules(folder)):
        if module.name not in (_MODULES if place else ("Transformer", "CLIPModel")):
            raise unsupported(f"module `{module.name}`")
        parts = PurePath(module.path).parts
        if (parts and not place) or ".." in parts or PurePath(module.path).is_absolute():
            raise unsupported(f"module `{module.name}` in the folder `{module.path}`")


def read_sentence_files(folder: Path, task: Task) -> SentenceFiles:
    check_modules(folder)
    model, modules = _model(folder), _modules(folder)
    if modules and task not in _KINDS[model.model_type]:  # They are for another use of its weights.
        return SentenceFiles()
    prompts = {name: text or "" for name, text in (model.prompts or {}).items()}
    if (default := model.default_prompt_name) not in (None, "query", "document", *prompts):
        raise ConfigError(f"its `default_prompt_name` is `{default}`, but it has no such prompt")
    own = _transformer(folder)
    options = own.processor_kwargs | own.tokenizer_args
    text = (own.processing_kwargs or {}).get("text", {})
    limit = text.get("max_length") or options.get("model_max_length") or own.max_seq_length
    poolings = [module_settings(folder, each) for each in modules if each.name == "Pooling"]
    return SentenceFiles(
        modules=tuple(modules[1:]),
        prompts=prompts,
        default_prompt=prompts.get(default, "") if default else "",
        pools_prompt=all(each.get("include_prompt", True) for each in poolings),
        truncate_dim=model.truncate_dim,
        activation=model.activation_fn,
        max_length=limit and int(limit),
        lowercase=bool(own.do_lower_case),
        tokenizer_options={name: options[name] for name in options.keys() & _TOKENIZER_OPTIONS},
    )


def module_settings(folder: Path, module: Module) -> dict[str, Any]:
    return _read(folder, str(PurePath(module.path, "config.json")), dict[str, Any], b"{}")


def unsupported(what: str) -> ConfigError:
    return ConfigError(f"its sentence-transformers {what} is not supported")


def _transformer(folder: Path) -> _Transformer:
    names = [f"sentence_{family}_config.json" for family in _FAMILIES]
    name = next((name for name in names if (folder / name).is_file()), names[0])
    given, own = (
        _read(folder, name, dict[str, Any], b"{}"),
        _read(folder, name, _Transformer, b"{}"),
    )
    known = _IDLE.union(own.__struct_fields__)
    unknown = [key for key, value in given.items() if key not in known and value is not None]
    for key in own.__struct_fields__:
        if key.endswith(("_args", "_kwargs")) and key != "processing_kwargs":
            taken = _TOKENIZER_OPTIONS if key.startswith(("processor", "tokenizer")) else set()
            unknown += [f"{key}.{each}" for each in getattr(own, key) if each not in _IDLE | taken]
    for part, settings in (own.processing_kwargs or {}).items():
        for key, value in settings.items():
            usual = key == "max_length" or value in _USUAL_TEXT_PROCESSING.get(key, ())
            unknown += [] if part == "text" and usual else [f"processing_kwargs.{part}.{key}"]
    if (outputs := _TEXT_OUTPUTS.get(own.transformer_task or "feature-extraction")) is None:
        unknown.append(f"transformer_task: {own.transformer_task}")
    elif text := own.modality_config.get("text"):
        if (text.method, text.method_output_name) not in outputs:
            unknown.append(f"modality_config.text: {text.method_output_name}")
        elif text.method_output_name == "last_hidden_state" and (
            own.module_output_name not in (None, "token_embeddings")
        ):
            unknown.append(f"module_output_name: {own.module_output_name}")
    if "message" in own.modality_config:  # Each text would go through the chat template.
        unknown.append("modality_config.message")
    if unknown:
        raise unsupported(f"setting `{unknown[0]}`, in {name},")
    return own


def _modules(folder: Path) -> list[Module]:
    return _read(folder, "modules.json", list[Module], b"[]")


def _model(folder: Path) -> _Model:
    return _read(folder, "config_sentence_transformers.json", _Model, b"{}")


def _read(folder: Path, name: str, kind: type[T], if_absent: bytes) -> T:
    file = folder / name
    try:
        return msgspec.json.decode(file.read_bytes() if file.is_file() else if_absent, type=kind)
    except (msgspec.DecodeError, OSError) as error:
        raise ConfigError(f"its {name} cannot be read: {error}") from None

"""Builds the served models of a deployment. Nothing here loads weights."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from tokenlane.adapter_files import locate_adapter
from tokenlane.deployment import Chain, Deployment, ModelConfig, StoreConfig
from tokenlane.model_files import load_model_info, transformers_without_torch
from tokenlane.pipeline import registry
from tokenlane.pipeline.chain import InputChain, OutputChain, StepSpec
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.executor import Executor
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import ChainKind, Options
from tokenlane.pipeline.served_model import ServedModel
from tokenlane.processors.input.constrain import Constrain
from tokenlane.processors.input.describe_tools import ignores_tools

if TYPE_CHECKING:
    from tokenlane.apis.openai.responses.store.store import Store

_RAW: Chain = ["raw_prompt", "tokenize"]
_OUTPUT: Chain = ["detokenize", "split_reasoning", "parse_tools", "stop_strings"]


def build_models(deployment: Deployment, file: Path | None = None) -> list[ServedModel]:
    """Entries that differ only in their names, templates and chains share one executor."""
    read, entries = cache(load_model_info), deployment.models
    own_code = any(entry.trust_remote_code for entry in entries)
    with registry.blaming(str(file)) if file else nullcontext():
        with nullcontext() if own_code else transformers_without_torch():
            infos = [
                read(
                    x.source,
                    x.chat_template,
                    x.context_length,
                    x.task,
                    x.images,
                    x.trust_remote_code,
                )
                for x in entries
            ]
        models = list(map(build_model, entries, infos))
    keys = [
        (
            model.info.folder.resolve(),
            type(model.executor),
            model.executor.options,
            model.info.task,
            model.info.takes_images,
            model.info.trust_remote_code,
            model.info.context_length,
            model.info.adapters,
        )
        for model in models
    ]
    for index, key in enumerate(keys):
        group = [place for place, other in enumerate(keys) if other == key]
        if group[0] == index and len(group) > 1:
            infos, executor = [models[place].info for place in group], models[index].executor
            markers = frozenset[str]().union(*(info.markers for info in infos))
            shared = type(executor)(executor.options, replace(infos[0], markers=markers))
            for place in group:
                models[place] = replace(models[place], executor=shared)
                _count_images(models[place].input, shared)
    return [each for model in models for each in (model, *_adapted(model))]


def _adapted(model: ServedModel) -> list[ServedModel]:
    return [replace(model, name=name, base=model.name) for name in model.info.adapters]


def build_model(entry: ModelConfig, info: ModelInfo) -> ServedModel:
    name = entry.name or entry.source
    with registry.blaming(f"model `{name}`"):
        # Before the chains, or a broken template would be blamed on the first step to use it.
        defaults = _default_chains(info)
    with registry.blaming(f"model `{name}`, output"):
        output = OutputChain(_steps(entry.output, _OUTPUT), info)
    with registry.blaming(f"model `{name}`, adapters"):
        info = _with_adapters(output.model, entry)
    chains: dict[ChainKind, InputChain] = {}
    for kind in get_args(ChainKind):
        with registry.blaming(f"model `{name}`, input.{kind}"):
            given = getattr(entry.input, kind)
            if kind in defaults:
                chains[kind] = InputChain(kind, _steps(given, defaults[kind]), info)
            elif given is not None:
                raise ConfigError(f"a model whose task is to {info.task} has no such chain")
    with registry.blaming(f"model `{name}`, executor"):
        options = dict(entry.executor)
        executor_name = str(options.pop("kind", "local"))
        executor_type = registry.find(registry.EXECUTORS, executor_name, Executor)
        if info.adapters and not executor_type.takes_adapters:
            raise ConfigError(f"`{executor_name}` takes no adapters")
        executor = registry.build(executor_name, executor_type, options, info)
    _count_images(chains, executor)
    return ServedModel(
        name=name,
        info=info,
        input=chains,
        output=output,
        constrain=Constrain(Options(), info),
        executor=executor,
    )


def _with_adapters(info: ModelInfo, entry: ModelConfig) -> ModelInfo:
    if not entry.adapters:
        return info
    if info.task != "generate":
        raise ConfigError(f"a model whose task is to {info.task} takes none")
    folders = {
        name: locate_adapter(name, source) if entry.is_local else None
        for name, source in entry.adapters.items()
    }
    return replace(info, adapters=folders)


def _count_images(chains: Mapping[ChainKind, InputChain], executor: Executor) -> None:
    for chain in chains.values():
        chain.prompt_length = executor.prompt_length


def _default_chains(info: ModelInfo) -> dict[ChainKind, Chain]:
    images: Chain = ["decode_images"] if info.takes_images else []
    if info.task != "generate":
        return {"embedding": images + _RAW}
    tools = ["describe_tools"] if ignores_tools(info) else []
    messages = ["normalize_text", "describe_schema", "adapt_history", *tools]
    return {"chat": [*images, *messages, "chat_template", "tokenize"], "completion": _RAW}


def open_store(config: StoreConfig) -> "Store":
    # Imported late, since only `serve` needs SQLAlchemy.
    from tokenlane.apis.openai.responses.store.database import resolve_url
    from tokenlane.apis.openai.responses.store.store import Store

    seconds = config.max_age_days * 24 * 3600
    return Store(resolve_url(config.url), max_age=seconds, max_size=config.max_bytes())


def _steps(chain: Chain | None, default: Chain) -> list[StepSpec]:
    return [
        StepSpec(name, options or {})
        for step in (default if chain is None else chain)
        for name, options in (step if isinstance(step, dict) else {step: None}).items()
    ]

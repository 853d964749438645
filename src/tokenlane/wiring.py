"""Builds the served models of a deployment. Nothing here loads weights."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from tokenlane.adapter_files import locate_adapter
from tokenlane.chains import DEFAULT_OUTPUT, as_specs, default_inputs, expand
from tokenlane.deployment import Deployment, ModelConfig, StoreConfig
from tokenlane.model_files import load_model_info, transformers_without_torch
from tokenlane.pipeline import registry
from tokenlane.pipeline.audio.step import SpeechStep
from tokenlane.pipeline.audio.window import WindowExecutor
from tokenlane.pipeline.chain import InputChain
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.executor import Executor
from tokenlane.pipeline.mistakes import is_built_in
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.output_chain import OutputChain
from tokenlane.pipeline.processor import ChainKind, InputProcessor, Options, OutputProcessor
from tokenlane.pipeline.served_model import Preprocess, ServedModel
from tokenlane.pipeline.stack import MiddlewareStack
from tokenlane.processors.input.constrain import Constrain
from tokenlane.processors.input.raw_prompt import RawPrompt
from tokenlane.processors.input.system_prompt import SystemPrompt
from tokenlane.processors.output.parse_tools import ParseTools
from tokenlane.sharing import Executors

if TYPE_CHECKING:
    from tokenlane.apis.openai.store.store import Store


def read_models(deployment: Deployment, file: Path | None = None) -> list[ModelInfo]:
    read, entries = cache(load_model_info), deployment.models
    own_code = any(entry.trust_remote_code for entry in entries)
    with _blaming(file), nullcontext() if own_code else transformers_without_torch():
        return [
            read(
                x.source,
                x.chat_template,
                x.context_length,
                x.task,
                x.images,
                x.trust_remote_code,
                x.revision,
            )
            for x in entries
        ]


def build_models(
    deployment: Deployment,
    file: Path | None = None,
    infos: Sequence[ModelInfo] | None = None,
    executors: Executors | None = None,
    preprocess: Preprocess | None = None,
) -> list[ServedModel]:
    infos = infos or read_models(deployment, file)
    with _blaming(file):
        models = list(map(build_model, deployment.models, infos))
        for index, executor in enumerate((executors or Executors()).share(models)):
            models[index] = replace(models[index], executor=executor, preprocess=preprocess)
            _count_images(models[index].input, executor)
        return introduce([each for model in models for each in (model, *_adapted(model))])


def introduce(models: Sequence[ServedModel]) -> list[ServedModel]:
    """To each other, so that one's middleware and steps can call the others."""
    peers: dict[str, ServedModel] = {}
    peers.update((model.name, replace(model, peers=peers)) for model in models)
    speech = {name: each for name, each in peers.items() if each.info.task == "transcribe"}
    for model in (each for each in models if not each.base):
        with registry.blaming(f"model `{model.name}`, middleware"):
            model.middleware.bind({each.name: each.info for each in models})
        for name, step in model.input_steps():
            if isinstance(step, SpeechStep):
                with registry.blaming(f"model `{model.name}`, input.chat: `{name}`"):
                    step.bind(speech)
    return list(peers.values())


def _blaming(file: Path | None) -> AbstractContextManager[None]:
    return registry.blaming(str(file)) if file else nullcontext()


def _adapted(model: ServedModel) -> list[ServedModel]:
    return [replace(model, name=name, base=model.name) for name in model.info.adapters]


def build_model(entry: ModelConfig, info: ModelInfo) -> ServedModel:
    name = entry.name or entry.source
    with registry.blaming(f"model `{name}`"):
        # Before the chains, or a broken template would be blamed on the first step to use it.
        defaults = default_inputs(info)
    with registry.blaming(f"model `{name}`, output"):
        output = OutputChain(expand(entry.output, DEFAULT_OUTPUT, OutputProcessor), info)
    with registry.blaming(f"model `{name}`, adapters"):
        info = _with_adapters(output.model, entry)
    chains: dict[ChainKind, InputChain] = {}
    for kind in get_args(ChainKind):
        with registry.blaming(f"model `{name}`, input.{kind}"):
            given = getattr(entry.input, kind)
            if given is False:
                continue
            if kind in defaults:
                chains[kind] = InputChain(kind, expand(given, defaults[kind], InputProcessor), info)
            elif given is not None:
                raise ConfigError(f"a model whose task is to {info.task} has no such chain")
    with registry.blaming(f"model `{name}`, middleware"):
        if entry.middleware and info.task != "generate":
            raise ConfigError(f"a model whose task is to {info.task} takes none")
        middleware = MiddlewareStack(as_specs(entry.middleware), info)
    with registry.blaming(f"model `{name}`, executor"):
        options = dict(entry.executor)
        executor_name = str(options.pop("kind", "local"))
        executor_type = registry.find(registry.EXECUTORS, executor_name, Executor)
        if info.adapters and not executor_type.takes_adapters:
            raise ConfigError(f"`{executor_name}` takes no adapters")
        if info.task == "transcribe" and not issubclass(executor_type, WindowExecutor):
            raise ConfigError(f"`{executor_name}` cannot transcribe: only `local` runs Whisper")
        executor = registry.build(executor_name, executor_type, options, info)
    _count_images(chains, executor)
    return ServedModel(
        name=name,
        info=info,
        input=chains,
        output=output,
        constrain=Constrain(Options(), info),
        executor=executor,
        middleware=middleware,
        private_chains=_private_chains(entry, chains),
    )


def _private_chains(
    entry: ModelConfig, chains: Mapping[ChainKind, InputChain]
) -> frozenset[ChainKind]:
    own_template = bool(entry.chat_template and Path(entry.chat_template).is_file())
    return frozenset(
        kind
        for kind, chain in chains.items()
        if (kind == "chat" and own_template) or any(_may_add_text(x) for _, x in chain.steps)
    )


def _may_add_text(step: InputProcessor) -> bool:
    """The operator's own."""
    if isinstance(step, RawPrompt):
        return bool(step.options.fim_template)
    return isinstance(step, SystemPrompt) or not is_built_in(step)


def format_warnings(model: ServedModel) -> list[str]:
    steps = [step for _, step in model.output.steps if isinstance(step, ParseTools)]
    return [step.fault for step in steps if step.fault and "chat" in model.input]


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


def open_store(config: StoreConfig) -> "Store":
    # Imported late, since only `serve` needs SQLAlchemy.
    from tokenlane.apis.openai.store.database import resolve_url
    from tokenlane.apis.openai.store.store import Store

    return Store(
        resolve_url(config.url),
        max_age=config.max_age_days * 24 * 3600,
        max_size=config.max_bytes(),
        max_files_size=config.max_files_bytes(),
    )

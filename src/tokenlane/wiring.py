"""Builds the served models of a deployment. Nothing here loads weights."""

from tokenlane.apis.store.database import resolve_url
from tokenlane.apis.store.store import Store
from tokenlane.deployment import Chain, Deployment, ModelConfig, StoreConfig
from tokenlane.model_files import load_model_info
from tokenlane.pipeline import registry
from tokenlane.pipeline.chain import InputChain, OutputChain, StepSpec
from tokenlane.pipeline.executor import Executor
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import ChainKind, Options
from tokenlane.pipeline.served import ServedModel
from tokenlane.processors.constrain import Constrain
from tokenlane.processors.describe_tools import ignores_tools

_CHAT: Chain = ["normalize_text", "adapt_history", "describe_tools", "chat_template", "tokenize"]
_COMPLETION: Chain = ["raw_prompt", "tokenize"]
_OUTPUT: Chain = ["detokenize", "split_reasoning", "parse_tools", "stop_strings"]


def build_models(deployment: Deployment) -> list[ServedModel]:
    return [
        build_model(entry, load_model_info(entry.source, entry.chat_template, entry.context_length))
        for entry in deployment.models
    ]


def build_model(entry: ModelConfig, info: ModelInfo) -> ServedModel:
    name = entry.name or entry.source
    with registry.blaming(f"model `{name}`"):
        # Before the chains, or a broken template would be blamed on the first step to use it.
        chat_steps = [step for step in _CHAT if step != "describe_tools" or ignores_tools(info)]
    with registry.blaming(f"model `{name}`, output"):
        output = OutputChain(_steps(entry.output, _OUTPUT), info)
    info = output.model
    with registry.blaming(f"model `{name}`, input.chat"):
        chat = InputChain("chat", _steps(entry.input.chat, chat_steps), info)
    with registry.blaming(f"model `{name}`, input.completion"):
        completion = InputChain("completion", _steps(entry.input.completion, _COMPLETION), info)
    with registry.blaming(f"model `{name}`, executor"):
        options = dict(entry.executor)
        kind = str(options.pop("kind", "local"))
        executor_type = registry.find(registry.EXECUTORS, kind, Executor)
        executor = registry.build(kind, executor_type, options, info)
    chains: dict[ChainKind, InputChain] = {"chat": chat, "completion": completion}
    return ServedModel(
        name=name,
        info=info,
        input=chains,
        output=output,
        constrain=Constrain(Options(), info),
        executor=executor,
    )


def open_store(config: StoreConfig) -> Store:
    seconds = config.max_age_days * 24 * 3600
    return Store(resolve_url(config.url), max_age=seconds, max_size=config.max_bytes())


def _steps(chain: Chain | None, default: Chain) -> list[StepSpec]:
    return [
        StepSpec(name, options or {})
        for step in (default if chain is None else chain)
        for name, options in ({step: None} if isinstance(step, str) else step).items()
    ]

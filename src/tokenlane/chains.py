"""From a chain as it is written to its steps, with `default` filled in."""

from collections.abc import Sequence

from tokenlane.deployment import Chain
from tokenlane.pipeline import registry
from tokenlane.pipeline.chain import StepSpec
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import (
    ChainKind,
    InputProcessor,
    InputStage,
    OutputProcessor,
    OutputStage,
)
from tokenlane.processors.input.describe_tools import ignores_tools

DEFAULT = "default"
DEFAULT_OUTPUT = ("detokenize", "split_reasoning", "parse_tools", "stop_strings")

_RAW = ["raw_prompt", "tokenize"]
_SINGLE = (InputStage.RENDER, InputStage.TOKENIZE, OutputStage.DETOKENIZE)

Side = type[InputProcessor] | type[OutputProcessor]


def default_inputs(info: ModelInfo) -> dict[ChainKind, list[str]]:
    if info.task == "transcribe":
        return {}
    images = ["decode_images"] if info.takes_images else []
    if info.task != "generate":
        return {"embedding": images + _RAW}
    tools = ["describe_tools"] if ignores_tools(info) else []
    messages = ["normalize_text", "describe_schema", "adapt_history", *tools]
    chat = ["read_files", *images, *messages, "chat_template", "tokenize"]
    return {"chat": chat, "completion": _RAW}


def as_specs(chain: Chain) -> list[StepSpec]:
    return [
        StepSpec(name, options or {})
        for step in chain
        for name, options in (step if isinstance(step, dict) else {step: None}).items()
    ]


def expand(chain: Chain | None, defaults: Sequence[str], side: Side) -> list[StepSpec]:
    """Beside `default`, a step goes to its own stage, or takes the place of its like."""
    given, usual = as_specs([DEFAULT] if chain is None else chain), as_specs([*defaults])
    places = [place for place, spec in enumerate(given) if spec.step == DEFAULT]
    if not places:
        return given
    if len(places) > 1 or given[places[0]].options:
        raise ConfigError(f"`{DEFAULT}` can stand once in a chain, and takes no options")

    def stage(spec: StepSpec) -> InputStage | OutputStage:
        found: Side = registry.find(registry.PROCESSORS, spec.step, side)
        return found.stage

    def stands_for(spec: StepSpec, other: StepSpec) -> bool:
        single = any(stage(spec) is stage(other) is each for each in _SINGLE)
        return single or spec.step == other.step

    before, after = given[: places[0]], given[places[0] + 1 :]
    for place, other in enumerate(usual):
        if found := [(own, x) for own in (before, after) for x in own if stands_for(x, other)]:
            own, usual[place] = found[0]
            own.remove(usual[place])
    return sorted([*before, *usual, *after], key=stage)

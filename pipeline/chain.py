"""Chains of input processors: checked when built, then run for each request."""

import inspect
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

from tokenlane.pipeline import registry
from tokenlane.pipeline.attachment import Attachment
from tokenlane.pipeline.changes import changes, snapshot
from tokenlane.pipeline.errors import ConfigError, PluginMistake, RequestError, ServerError
from tokenlane.pipeline.heavy_work import work_on
from tokenlane.pipeline.image import Image
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.mistakes import blame, fault_in, is_built_in
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.plugin_loop import wait_for
from tokenlane.pipeline.processor import (
    ChainKind,
    InputProcessor,
    InputStage,
)
from tokenlane.pipeline.request import InputRequest, Timing

logger = logging.getLogger(__name__)

_READERS = {"file": "read_files", "audio": "transcribe_audio"}


class StepSpec(NamedTuple):
    step: str | type
    options: Mapping[str, Any]


class InputChain:
    """Input processors in the order of their stages. Any other order is a `ConfigError`."""

    def __init__(self, kind: ChainKind, specs: Sequence[StepSpec], model: ModelInfo) -> None:
        self.steps: list[tuple[str, InputProcessor]] = []
        # The executor's, which alone knows how many tokens an image becomes.
        self.prompt_length: Callable[[Sequence[int], Sequence[Image]], int] | None = None
        for step, options in specs:
            name, processor = (
                registry.name_of(step),
                registry.find(registry.PROCESSORS, step, InputProcessor),
            )
            if kind not in processor.chains:
                raise ConfigError(f"`{name}` cannot be used in a {kind} chain")
            self.steps.append((name, registry.build(name, processor, options, model)))
            self.steps[-1][1].count_tokens = partial(self._count_tokens, len(self.steps))
        renderer = "chat_template" if kind == "chat" else "raw_prompt"
        check_stages(
            [(name, processor.stage) for name, processor in self.steps],
            required={InputStage.RENDER: renderer, InputStage.TOKENIZE: "tokenize"},
        )
        self._readers = sum(step.stage is InputStage.ATTACHMENTS for _, step in self.steps)

    def read_attachments(self, request: InputRequest, *, explain: bool = False) -> None:
        """The first stage. It refuses what none of its steps has read."""
        self._run(self.steps[: self._readers], request, explain)
        for part in request.parts():
            if isinstance(part, Attachment):
                lack = f"its chain has no `{_READERS[part.kind]}`"
                message = f"This model cannot take `{part.param}`: {lack}."
                raise RequestError(message, param=part.param, code="unsupported_parameter")

    def run(self, request: InputRequest, *, explain: bool = False) -> None:
        """The other stages."""
        self._run(self.steps[self._readers :], request, explain)

    def _run(
        self, steps: Sequence[tuple[str, InputProcessor]], request: InputRequest, explain: bool
    ) -> None:
        suspect = None  # the first step after which the request was in no shape for ours
        for name, processor in steps:
            try:
                run_processor(name, processor, request, explain=explain)
            except ServerError:
                if suspect and (fault := fault_in(request)):
                    raise blame(suspect, PluginMistake(fault)) from None
                raise
            if not (suspect or is_built_in(processor)) and fault_in(request):
                suspect = name

    def _count_tokens(self, start: int, request: InputRequest) -> int:
        (trial := request.copy()).trial = True
        self._run(self.steps[start:], trial, False)
        ids, measure = trial.token_ids or (), self.prompt_length
        return measure(ids, trial.images) if measure and trial.images else len(ids)


def _snapshot(request: InputRequest) -> Any:
    with work_on(request):
        return snapshot(request)


def _changes_since(before: Any, request: InputRequest) -> list[Json]:
    with work_on(request):
        return list(changes(before, snapshot(request)))


def run_processor(
    name: str, processor: InputProcessor, request: InputRequest, *, explain: bool = False
) -> None:
    """With `explain`, its timing says what it changed."""
    try:
        before, started = explain and _snapshot(request), time.time()
        if inspect.isawaitable(result := processor.process(request)):
            result = wait_for(result)
        seconds = max(time.time() - started, 0)
        if not is_built_in(processor):
            _check_result(name, processor, request, result)
        changed = _changes_since(before, request) if explain else []
    except RecursionError:
        raise RequestError("The request is nested too deeply.") from None
    except (Exception, SystemExit) as error:
        raise blame(name, error) from error
    request.timings.append(Timing(name, started, seconds, changed))


def _check_result(
    name: str, processor: InputProcessor, request: InputRequest, result: object
) -> None:
    if processor.stage is InputStage.TOKENIZE and request.token_ids is None:
        raise PluginMistake("a step that tokenizes must set `request.token_ids`")
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise PluginMistake("its `process` must not `yield`, or it never runs")
    if result is not None and result is not request:
        _warn_once(name, type(result).__name__)


@cache
def _warn_once(name: str, kind: str) -> None:
    logger.warning(
        "`%s` returned a `%s`, which is ignored: change the request in place", name, kind
    )


def check_stages(steps: Sequence[tuple[str, IntEnum]], required: Mapping[IntEnum, str]) -> None:
    for (before, early), (after, late) in pairwise(steps):
        if late < early:
            order = " → ".join(stage.name.lower() for stage in type(late))
            raise ConfigError(f"`{after}` must come before `{before}`: the stages run {order}")
    for stage, example in required.items():
        count = sum(found is stage for _, found in steps)
        if count != 1:
            raise ConfigError(
                f"the chain needs one {stage.name.lower()} step, such as `{example}`, "
                f"but has {count}"
            )

"""Turns all that a request asks of its reply into one constraint."""

from dataclasses import dataclass
from hashlib import blake2b
from threading import Lock

import msgspec
from cachetools import LRUCache

from tokenlane.pipeline.constraint import Constraint, Outcome
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.request import InputRequest, OutputOptions, ReasoningState
from tokenlane.processors.constraints.calls import CallableTool, constrain_answer
from tokenlane.processors.constraints.content import Content, constrain_content, json_fault
from tokenlane.processors.constraints.tool_grammars import ToolReader, ToolSet
from tokenlane.processors.constraints.validation import SchemaFault
from tokenlane.processors.formats.detection import reasoning_format_of, tool_format_of
from tokenlane.processors.formats.framed_answer import framed
from tokenlane.processors.formats.tool_format import Tools

_CACHE_BYTES = 64 << 20
_GROWTH = 16  # from the bytes that ask for a constraint, to those of its schemas and grammars


@dataclass(frozen=True)
class _Check:
    """Catches what a grammar cannot express, and what a stop string cut short."""

    param: str
    content: Content | None
    tools: dict[str, CallableTool]
    must_call: bool
    loose: ToolSet | None  # if calls to the tools that are not strict are checked too

    def __call__(self, outcome: Outcome) -> None:
        if fault := self._fault_in(outcome):
            raise RequestError(
                f"The model's reply does not satisfy `{self.param}`: {fault}.",
                param=self.param,
                code="constraint_not_satisfied",
                status=422,
            )

    def _fault_in(self, outcome: Outcome) -> str | None:
        for name, arguments in outcome.calls:
            validator = self.tools[name].validator if name in self.tools else None
            if validator and (fault := json_fault(arguments, validator)):
                return f"the arguments for `{name}`: {fault}"
            if self.loose and not validator and (fault := self.loose.fault_in(name, arguments)):
                return f"the arguments for `{name}`: {fault}"
        if self.loose and outcome.unparsed:
            return "a call could not be read"
        if outcome.calls:
            return None
        if self.must_call:
            return "it holds no tool call"
        if self.content is None:
            return None
        return self.content.fault_in(outcome.text, outcome.stopped_by_processor)


class Constrain(InputProcessor):
    """Runs after every input chain, so that no deployment can leave a constraint unenforced."""

    stage = InputStage.TOKENS

    def __init__(self, options: Options, model: ModelInfo) -> None:
        super().__init__(options, model)
        # Only formats that the output chain reads: other markers would end up in the content.
        self._tool_format = tool_format_of(model) if model.tool_format else None
        self._reasoning = reasoning_format_of(model) if model.reasoning_format else None
        self._reader, self._lock = ToolReader(), Lock()
        self._known: LRUCache[bytes, tuple[Constraint, _Check | None, int]] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda entry: min(entry[2], _CACHE_BYTES)
        )

    def process(self, request: InputRequest) -> None:
        output, state = request.output, request.reasoning if self._reasoning else "closed"
        if output.must_call and not self._tool_format:
            message = "A call cannot be forced: this model has no tool format."
            raise RequestError(message, param="tool_choice")
        tools = output.tools if self._tool_format else []
        budget = None if state == "closed" else output.thinking_budget
        if not (output.format or tools or budget is not None):
            return
        tools_json = msgspec.json.encode(tools)
        calls = (
            msgspec.Raw(tools_json),
            output.text_grammars,
            output.must_call,
            output.check_calls,
            output.parallel_tool_calls,
        )
        asked = (output.format, calls, state, budget, request.cache_salt)
        key = blake2b(encoded := msgspec.json.encode(asked)).digest()
        with self._lock:
            known = self._known.get(key)
        if known is None:
            built = self._build(output, tools_json, state, budget, request.cache_salt)
            known = *built, len(encoded) * _GROWTH
            with self._lock:
                self._known[key] = known
        request.constraint, request.check, _ = known

    def _build(
        self,
        output: OutputOptions,
        tools_json: bytes,
        state: ReasoningState,
        budget: int | None,
        salt: str,
    ) -> tuple[Constraint, _Check | None]:
        param = (
            output.format.param
            if output.format
            else "tools"
            if output.tools
            else "thinking_token_budget"
        )
        try:
            content = constrain_content(output.format) if output.format else None
        except SchemaFault as fault:
            raise RequestError(f"Invalid `{param}`: {fault}.", param=param) from None

        def whole(tools: Tools) -> bytes:
            answer = constrain_answer(
                self._tool_format,
                tools,
                content.grammar if content else None,
                must_call=must_call,
                parallel=parallel,
            )
            answer = framed(answer, self._tool_format)
            thinks = self._reasoning if state != "closed" else None
            grammar = thinks.grammar(answer, state, budget) if thinks else answer.grammar()
            return msgspec.json.encode(grammar)

        must_call, parallel, tools = output.must_call, output.parallel_tool_calls, None
        if self._tool_format and output.tools:
            alone = msgspec.json.encode(content.grammar) if content else None
            tools = ToolSet(
                tools_json,
                output.text_grammars,
                self._tool_format,
                self._reader,
                salt,
                alone,
                whole,
            )
        strict = tools.strict if tools else {}
        promises = bool(content or must_call or strict)
        constraint = Constraint(
            grammars=tools.grammars if tools else (whole(()),),
            param=param,
            compact_json=bool(output.format and output.format.compact_json),
            essential=promises or budget is not None,
            cache_salt=salt,
            tools=tools,
        )
        loose = tools if output.check_calls else None
        return constraint, _Check(
            param, content, strict, must_call, loose
        ) if promises or loose else None

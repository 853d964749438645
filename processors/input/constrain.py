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
from tokenlane.processors.constraints.budget import READING_SECONDS, cpu_budget
from tokenlane.processors.constraints.calls import CallableTool, constrain_answer
from tokenlane.processors.constraints.content import Content, constrain_content, json_fault
from tokenlane.processors.constraints.leading_space import may_begin_with_space
from tokenlane.processors.constraints.size import encode_grammar
from tokenlane.processors.constraints.tool_grammars import ToolReader, ToolSet, refusing
from tokenlane.processors.formats.detection import reasoning_format_of, tool_format_of
from tokenlane.processors.formats.framed_answer import framed
from tokenlane.processors.formats.tool_format import Tools

_CACHE_BYTES = 64 << 20
_REFUSAL_BYTES = 4096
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


@dataclass(frozen=True)
class _Refusal:
    """What is kept of an error, whose traceback would keep the whole request."""

    message: str
    param: str | None


_Built = tuple[Constraint, _Check | None]


class Constrain(InputProcessor):
    """Runs after every input chain, so that no deployment can leave a constraint unenforced."""

    stage = InputStage.TOKENS

    def __init__(self, options: Options, model: ModelInfo) -> None:
        super().__init__(options, model)
        # Only formats that the output chain reads: other markers would end up in the content.
        self._tool_format = tool_format_of(model) if model.tool_format else None
        self._reasoning = reasoning_format_of(model) if model.reasoning_format else None
        self._reader, self._lock = ToolReader(), Lock()
        self._known: LRUCache[bytes, tuple[_Built | _Refusal, int]] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda entry: min(entry[1], _CACHE_BYTES)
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
            try:
                with refusing("tools"), cpu_budget(2 * READING_SECONDS):  # with all strict tools
                    built = self._build(output, tools_json, state, budget, request.cache_salt)
                known = built, len(encoded) * _GROWTH
            except RequestError as error:  # Clients try again, and it may have taken seconds.
                known = _Refusal(str(error), error.param), _REFUSAL_BYTES
            with self._lock:
                self._known[key] = known
        if isinstance(verdict := known[0], _Refusal):
            raise RequestError(verdict.message, param=verdict.param)
        request.constraint, request.check = verdict

    def _build(
        self,
        output: OutputOptions,
        tools_json: bytes,
        state: ReasoningState,
        budget: int | None,
        salt: str,
    ) -> _Built:
        param = (
            output.format.param
            if output.format
            else "tools"
            if output.tools
            else "thinking_token_budget"
        )
        with refusing(param), cpu_budget(READING_SECONDS):
            content = constrain_content(output.format) if output.format else None
            alone = encode_grammar(content.grammar) if content and output.tools else None
            spaced = bool(
                state != "closed" and output.format and may_begin_with_space(output.format)
            )

        @refusing(param)
        def whole(tools: Tools) -> bytes:
            answer = constrain_answer(
                self._tool_format,
                tools,
                content.grammar if content else None,
                must_call=must_call,
                parallel=parallel,
                spaced=spaced,
            )
            answer = framed(answer, self._tool_format)
            thinks = self._reasoning if state != "closed" else None
            grammar = thinks.grammar(answer, state, budget) if thinks else answer.grammar()
            return encode_grammar(grammar)

        must_call, parallel, tools = output.must_call, output.parallel_tool_calls, None
        if self._tool_format and output.tools:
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
            spaced=spaced,
            cache_salt=salt,
            tools=tools,
        )
        loose = tools if output.check_calls else None
        return constraint, _Check(
            param, content, strict, must_call, loose
        ) if promises or loose else None

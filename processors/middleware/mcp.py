"""Tools of the operator's MCP servers, run in a loop on this side."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from importlib.util import find_spec
from itertools import count
from typing import Annotated, Any

from msgspec import Meta

from tokenlane import (
    Annotation,
    Chat,
    ConfigError,
    Event,
    Finished,
    Generate,
    InputRequest,
    Message,
    Middleware,
    ModelInfo,
    Options,
    RequestError,
    Text,
    ToolCall,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    collect,
)
from tokenlane.processors.middleware.mcp_server import McpServer, Result, ServerSettings

_Positive = Annotated[int, Meta(ge=1)]
_CALLS = (ToolCallStart, ToolCallArguments, ToolCallEnd)
_NO_MORE = Result("No more calls can be made. Answer with what you have.", failed=True)
_TOO_MANY = Result("It was not run: too many calls were made.", failed=True)


class Mcp(Middleware):
    """Offers the model the tools of MCP servers, and runs its calls until it answers."""

    class Settings(Options, frozen=True):
        servers: Annotated[dict[str, ServerSettings], Meta(min_length=1)]
        rounds: _Positive = 8
        calls: _Positive = 8  # in a round
        seconds: Annotated[float, Meta(gt=0)] = 30  # for each call, and to connect
        result_size: _Positive = 8000  # characters

    options_type = Settings

    def __init__(self, options: Settings, model: ModelInfo) -> None:
        super().__init__(options, model)
        if not find_spec("mcp"):
            raise ConfigError("it needs the `mcp` extra: pip install '.[mcp]'")
        if not model.tool_format:
            raise ConfigError("this model has no tool format")
        self._servers = [McpServer(name, x, options.seconds) for name, x in options.servers.items()]
        self._by_tool: dict[str, McpServer] = {}

    async def start(self) -> None:
        for server in self._servers:
            await server.start()
            for name in server.tools:
                if (other := self._by_tool.setdefault(name, server)) is not server:
                    raise ConfigError(
                        f"`{other.name}` and `{server.name}` both have the tool `{name}`; "
                        "list the `tools` of one without it"
                    )

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop() for server in self._servers))

    async def run(self, request: InputRequest, generate: Generate) -> AsyncIterator[Event]:
        ours, sampling = self._offer(request), request.sampling
        tokens, allowed = sampling.max_tokens, request.output.max_tool_calls
        gap, told = "", False  # told: the model knows that it can call no more
        for number in count():
            written: list[Event] = []
            theirs = passed_on = False  # A call has gone to the client, whose turn it is then.
            try:
                async for event in generate(request.copy() if ours else request):
                    written.append(event)
                    if isinstance(event, ToolCallStart):
                        theirs = event.name not in ours
                        passed_on |= theirs
                    elif gap and isinstance(event, Text) and event.text:
                        event, gap = Text(gap + event.text, event.tokens), ""
                    if theirs or not isinstance(event, _CALLS):
                        yield event
            except RequestError as error:
                if number and error.code == "context_length_exceeded":
                    break
                raise
            (reasoning, text, calls), end = collect(written), written[-1]
            assert isinstance(end, Finished)
            if passed_on or end.reason != "tool_calls":
                return
            if tokens is not None:  # As a ceiling, since results take room in the context.
                tokens -= end.usage.completion_tokens
                sampling.max_tokens, sampling.token_ceiling = None, tokens
            if told or (tokens is not None and tokens <= sampling.min_tokens):
                break
            gap = "\n\n" if text else gap
            made = [ToolCall(id=x.id, name=x.name, arguments=arguments) for x, arguments in calls]
            most = min(self.options.calls, len(made) if allowed is None else allowed)
            told = number == self.options.rounds or most <= 0
            results = [_NO_MORE] * len(made) if told else await self._results(made, most)
            allowed = allowed and allowed - min(most, len(made))
            for call, result in zip([] if told else made, results, strict=False):
                server = self._by_tool[call.name].name
                shown = {"server": server, "tool": call.name, "arguments": call.arguments}
                yield Annotation("mcp", shown | {"failed": result.failed})
            request.chat.messages += [
                Message(
                    role="assistant", content=text, reasoning=reasoning or None, tool_calls=made
                ),
                *(
                    Message(role="tool", content=self._cut(result.text), tool_call_id=call.id)
                    for call, result in zip(made, results, strict=True)
                ),
            ]
            # A call that the client demands must be one that it gets.
            request.output.must_call &= len(request.output.tools) > len(ours)
        yield Finished("length")

    def _offer(self, request: InputRequest) -> set[str]:
        """Adds our tools to it. Of two with one name, the client's stays."""
        chat, output = request.payload, request.output
        if not isinstance(chat, Chat) or output.only_these_tools or not chat.add_generation_prompt:
            return set()
        taken = {tool["function"]["name"] for tool in chat.tools or ()}
        tools: dict[str, Any] = {
            name: server.tools[name] for name, server in self._by_tool.items() if name not in taken
        }
        chat.tools = [*(chat.tools or ()), *tools.values()] or None
        output.tools = [*output.tools, *tools.values()]
        return set(tools)

    async def _results(self, calls: Sequence[ToolCall], most: int) -> list[Result]:
        results = await asyncio.gather(*map(self._call, calls[:most]))
        return [*results, *[_TOO_MANY] * (len(calls) - len(results))]

    async def _call(self, call: ToolCall) -> Result:
        try:
            arguments = json.loads(str(call.arguments) or "{}")
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            call.arguments = {"invalid_arguments": call.arguments}  # A template may need an object.
            return Result("The arguments are no JSON object.", failed=True)
        return await self._by_tool[call.name].call(call.name, arguments)

    def _cut(self, text: str) -> str:
        most = self.options.result_size
        return text if len(text) <= most else f"{text[:most]}\n[cut: it has {len(text)} characters]"

"""The connection to one MCP server."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from msgspec import Meta

from tokenlane import ConfigError, Options

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult

logger = logging.getLogger(__name__)

_MOST_TOOLS = 1024


class ServerSettings(Options, frozen=True):
    command: Annotated[list[str], Meta(min_length=1)] | None = None  # over stdio
    env: dict[str, str] = {}
    url: str | None = None  # over streamable HTTP
    headers: dict[str, str] = {}
    tools: list[str] | None = None  # None: all


class Result(NamedTuple):
    text: str
    failed: bool = False


class McpServer:
    """Its tools are listed once. A connection that is lost is made again by the next call."""

    def __init__(self, name: str, settings: ServerSettings, seconds: float) -> None:
        if (settings.command is None) == (settings.url is None):
            raise ConfigError(f"`{name}` needs either `command` or `url`")
        if settings.headers if settings.command else settings.env:
            raise ConfigError(f"`{name}`: `env` goes with `command`, and `headers` with `url`")
        self.name, self._settings, self._seconds = name, settings, seconds
        self.tools: dict[str, dict[str, Any]] = {}  # in Chat's shape
        self._connection: _Connection | None = None
        self._holders: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        try:
            async with asyncio.timeout(self._seconds):
                await self._list_tools(await asyncio.shield(self._connected().client))
        except Exception as error:
            raise ConfigError(f"the server `{self.name}` cannot be used: {_cause(error)}") from None
        wanted = self._settings.tools
        if missing := [name for name in wanted or () if name not in self.tools]:
            has = ", ".join(self.tools)
            raise ConfigError(f"the server `{self.name}` has no tool `{missing[0]}`, only: {has}")
        self.tools = self.tools if wanted is None else {name: self.tools[name] for name in wanted}

    async def stop(self) -> None:
        for holder in self._holders:
            holder.cancel()
        await asyncio.gather(*self._holders, return_exceptions=True)

    async def call(self, name: str, arguments: dict[str, Any]) -> Result:
        """A failure is a result too, so that the model can go on without it."""
        from mcp import MCPError
        from mcp.types import CONNECTION_CLOSED, INVALID_REQUEST

        connection = self._connected()
        lost = (CONNECTION_CLOSED, INVALID_REQUEST)  # The second is the SDK's for an ended session.
        try:
            async with asyncio.timeout(self._seconds):
                client = await asyncio.shield(connection.client)
                return _as_text(await client.call_tool(name, arguments))
        except TimeoutError:
            if not connection.client.done():
                connection.holder.cancel()
            return Result(f"The tool gave no result in {self._seconds:g} seconds.", failed=True)
        except Exception as error:
            if isinstance(error, MCPError) and error.code not in lost:
                return Result(error.message, failed=True)
            logger.warning("The MCP server `%s` failed: %s", self.name, type(error).__name__)
            if isinstance(error, MCPError | OSError):
                connection.holder.cancel()
            return Result("The tool's server failed.", failed=True)

    def _connected(self) -> "_Connection":
        held = self._connection
        if held is None or held.holder.done() or held.holder.cancelling():
            client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
            held = self._connection = _Connection(client, asyncio.create_task(self._hold(client)))
            self._holders.add(held.holder)
            held.holder.add_done_callback(self._holders.discard)
        return held

    async def _hold(self, client: "asyncio.Future[Client]") -> None:
        """The SDK's client must be left by the task that entered it."""
        failure: Exception = ConnectionError("it did not answer")
        try:
            async with _client(self._settings) as entered:
                client.set_result(entered)
                await asyncio.Event().wait()
        except Exception as error:
            failure = error
        finally:
            if not client.done():
                client.set_exception(failure)
                client.exception()  # Nobody may be waiting for it any more.

    async def _list_tools(self, client: "Client") -> None:
        page = await client.list_tools()
        while True:
            for tool in page.tools:
                described = {"description": tool.description} if tool.description else {}
                function = {"name": tool.name, **described, "parameters": tool.input_schema}
                self.tools[tool.name] = {"type": "function", "function": function}
            if len(self.tools) > _MOST_TOOLS:
                raise ValueError(f"it has over {_MOST_TOOLS} tools")
            if not page.next_cursor:
                return
            page = await client.list_tools(cursor=page.next_cursor)


class _Connection(NamedTuple):
    client: "asyncio.Future[Client]"
    holder: asyncio.Task[None]


@asynccontextmanager
async def _client(settings: ServerSettings) -> AsyncIterator["Client"]:
    import httpx2
    from mcp import Client, StdioServerParameters
    from mcp.client.streamable_http import streamable_http_client

    async with AsyncExitStack() as stack:
        if settings.command:
            program, *arguments = settings.command
            client = Client(
                StdioServerParameters(command=program, args=arguments, env=settings.env)
            )
        else:
            http = httpx2.AsyncClient(headers=settings.headers, timeout=None)
            await stack.enter_async_context(http)
            client = Client(streamable_http_client(str(settings.url), http_client=http))
        yield await stack.enter_async_context(client)


def _as_text(result: "CallToolResult") -> Result:
    pieces = [
        getattr(getattr(part, "resource", part), "text", None) or f"[{part.type}, left out]"
        for part in result.content
    ]
    if not pieces and result.structured_content is not None:
        pieces = [json.dumps(result.structured_content, ensure_ascii=False)]
    return Result("\n".join(pieces), failed=bool(result.is_error))


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return "it did not answer in time" if isinstance(error, TimeoutError) else repr(error)

"""A real MCP server: over stdio, or with a port, over HTTP."""

import asyncio
import os
import sys

from mcp.server import MCPServer

server = MCPServer("harbor", log_level="ERROR")


@server.tool()
def lookup_berth(ship: str) -> str:
    """Gives the number of the berth where a ship lies."""
    return f"{ship} lies at berth {os.environ.get('BERTH', '4172')}."


@server.tool()
def echo(text: str, times: int = 1) -> str:
    """Repeats a text."""
    return text * times


@server.tool()
async def sleep() -> str:
    """Never answers."""
    await asyncio.sleep(3600)
    return ""


@server.tool()
def die() -> str:
    """Ends the server."""
    os._exit(1)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()

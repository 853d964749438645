"""The routes under /v1/messages."""

from litestar import Router


def messages_router() -> Router:
    return Router("/v1/messages", route_handlers=[])

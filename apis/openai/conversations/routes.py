"""The routes under /v1/conversations."""

from litestar import Router


def conversations_router() -> Router:
    return Router("/v1/conversations", route_handlers=[])

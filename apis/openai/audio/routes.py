"""The routes under /v1/audio."""

from litestar import Router


def audio_router() -> Router:
    return Router("/v1/audio", route_handlers=[])

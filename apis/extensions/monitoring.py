"""GET /health, /metrics and /version"""

import asyncio
from importlib import metadata

from litestar import Response, get
from litestar.datastructures import State

from tokenlane.apis.http.body import HttpRequest
from tokenlane.apis.http.context import context_of
from tokenlane.pipeline.errors import ServerError


@get("/health")
async def health(request: HttpRequest) -> dict[str, str]:
    for model in context_of(request).models:
        if not model.executor.healthy:
            raise ServerError(
                f"The engine of `{model.name}` is not running.",
                code="engine_unavailable",
                status=503,
            )
    return {"status": "ok"}


@get("/metrics")
async def metrics(state: State) -> Response[bytes]:
    """Prometheus metrics."""
    return Response(
        await asyncio.to_thread(state.metrics.text), media_type="text/plain; version=0.0.4"
    )


@get("/version")
async def version() -> dict[str, str]:
    return {"version": metadata.version("tokenlane")}

"""GET /health and /metrics"""

from litestar import Response, get
from litestar.datastructures import State

from tokenlane.pipeline.errors import ServerError


@get("/health")
async def health(state: State) -> dict[str, str]:
    for model in state.models:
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
    return Response(state.metrics.text(), media_type="text/plain; version=0.0.4")

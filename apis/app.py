"""The HTTP application."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from litestar import Litestar
from litestar.datastructures import State

from tokenlane.apis.chat.route import create_chat_completion
from tokenlane.apis.completions.route import create_completion
from tokenlane.apis.embeddings import create_embeddings
from tokenlane.apis.errors import error_response
from tokenlane.apis.gate import Gate
from tokenlane.apis.home import home
from tokenlane.apis.inspect.routes import inspect_router
from tokenlane.apis.metrics import Metrics, metrics
from tokenlane.apis.models import health, list_models, retrieve_model
from tokenlane.apis.openapi import openapi
from tokenlane.apis.responses.background import Background
from tokenlane.apis.responses.routes import responses_router
from tokenlane.apis.responses.sealing import Sealer
from tokenlane.apis.scoring import rerank, score
from tokenlane.apis.settings import ApiSettings
from tokenlane.apis.store.store import Store
from tokenlane.apis.tokens import detokenize, tokenize
from tokenlane.pipeline.served import ServedModel

_THREADS = 256
_UNLIMITED = 1 << 62  # `read_fields` applies the limit, and names it.


def create_app(
    models: Sequence[ServedModel],
    store: Store,
    settings: ApiSettings,
    encryption_key: str | None = None,
) -> Gate:
    background, measured = Background(store), Metrics(models)
    keys = [encryption_key.encode()] if encryption_key else []

    @asynccontextmanager
    async def lifespan(app: Litestar) -> AsyncIterator[None]:
        # Processors may block, and a few slow ones must not use up the threads.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        sweeping = asyncio.create_task(store.keep_bounded())
        try:
            yield
        finally:
            sweeping.cancel()
            await background.stop(gate.seconds_to_drain())

    shared = {
        "models": models,
        "started": int(time.time()),
        "settings": settings,
        "store": store,
        "background": background,
        "metrics": measured,
        "sealer": Sealer(*keys, store.encryption_key),
    }
    app = Litestar(
        route_handlers=[
            home,
            create_chat_completion,
            create_completion,
            responses_router(),
            create_embeddings,
            score,
            rerank,
            inspect_router(),
            list_models,
            retrieve_model,
            health,
            metrics,
            openapi,
            tokenize,
            detokenize,
        ],
        state=State(shared),
        lifespan=[lifespan],
        exception_handlers={Exception: error_response},
        request_max_body_size=_UNLIMITED,
        openapi_config=None,
        logging_config=None,
    )
    gate = Gate(app, models, settings, measured, store.encryption_key, background)
    return gate

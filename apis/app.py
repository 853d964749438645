"""Puts the APIs together: their routes, their dialects, and the state that they share."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from litestar import Litestar
from litestar.datastructures import State
from litestar.utils import normalize_path

from tokenlane.apis.anthropic.dialect import AnthropicDialect
from tokenlane.apis.anthropic.routes import messages_router
from tokenlane.apis.extensions.home import PageDialect, home
from tokenlane.apis.extensions.inspect.recent import RecentRequests
from tokenlane.apis.extensions.inspect.routes import inspect_router
from tokenlane.apis.extensions.monitoring import health, metrics, version
from tokenlane.apis.extensions.openapi import openapi
from tokenlane.apis.extensions.scoring import classify, rerank, score
from tokenlane.apis.extensions.tokens import detokenize, tokenize
from tokenlane.apis.http.admission import AdmissionMiddleware
from tokenlane.apis.http.auth import key_owners
from tokenlane.apis.http.dialect import Dialect
from tokenlane.apis.http.errors import error_response
from tokenlane.apis.observability.metrics import Metrics
from tokenlane.apis.observability.processes import watch_loop_lag
from tokenlane.apis.openai.audio.routes import audio_router
from tokenlane.apis.openai.batches.routes import batches_router
from tokenlane.apis.openai.batches.runner import BatchRunner
from tokenlane.apis.openai.chat.route import create_chat_completion
from tokenlane.apis.openai.completions.route import create_completion
from tokenlane.apis.openai.conversations.routes import conversations_router
from tokenlane.apis.openai.dialect import OpenAiDialect
from tokenlane.apis.openai.embeddings import create_embeddings
from tokenlane.apis.openai.files import files_router
from tokenlane.apis.openai.models import list_models, retrieve_model
from tokenlane.apis.openai.responses.background import BackgroundResponses
from tokenlane.apis.openai.responses.routes import responses_router
from tokenlane.apis.openai.responses.sealing import Sealer
from tokenlane.apis.openai.store.owners import remember_names
from tokenlane.apis.openai.store.store import Store
from tokenlane.apis.settings import ApiSettings
from tokenlane.pipeline.served_model import ServedModel

_THREADS = 256
_POLL_SECONDS = 0.1
_UNLIMITED = 1 << 62  # `read_json` applies the limit, and names it.
_OPENAI, _ANTHROPIC, _PAGES = OpenAiDialect(), AnthropicDialect(), PageDialect()


def dialect_for(path: str) -> Dialect:
    if path.startswith("/v1/messages"):
        return _ANTHROPIC
    return _PAGES if path in ("/", "/inspect") else _OPENAI


def widen_threads() -> None:
    """Processors may block, and a few slow ones must not use up the threads."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))


def create_app(
    models: Sequence[ServedModel],
    store: Store,
    settings: ApiSettings,
    encryption_key: str | None = None,
) -> AdmissionMiddleware:
    background, measured = BackgroundResponses(store), Metrics(models)
    recent = RecentRequests()
    batches = BatchRunner(store.batches, store.files, settings.batch_concurrency)
    keys = [encryption_key.encode()] if encryption_key else []

    @asynccontextmanager
    async def lifespan(app: Litestar) -> AsyncIterator[None]:
        widen_threads()
        await remember_keys(admission, settings)
        watching = asyncio.create_task(watch_loop_lag(measured.loop_lag.observe))
        sweeping = asyncio.create_task(store.keep_bounded())
        batching = asyncio.create_task(batches.serve(admission))
        try:
            yield
        finally:
            watching.cancel()
            sweeping.cancel()
            batching.cancel()
            await asyncio.wait([batching])
            await background.stop(admission.seconds_to_drain())
            await recent.close()

    shared = {
        "started": int(time.time()),
        "settings": settings,
        "store": store,
        "background": background,
        "batches": batches,
        "metrics": measured,
        "recent": recent,
        "sealer": Sealer(*keys, store.encryption_key),
    }
    app = Litestar(
        route_handlers=[
            home,
            create_chat_completion,
            create_completion,
            responses_router(),
            conversations_router(),
            messages_router(),
            audio_router(),
            files_router(),
            batches_router(),
            create_embeddings,
            score,
            rerank,
            classify,
            inspect_router(),
            list_models,
            retrieve_model,
            health,
            metrics,
            version,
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
    admission = AdmissionMiddleware(
        app,
        dialect_for,
        models,
        settings,
        measured,
        store.encryption_key,
        store.files.read,
    )
    admission.on_close, app.state.admission = recent.keep, admission
    admission.route_of = _route_finder(app)
    return admission


def _route_finder(app: Litestar) -> Callable[[str], str]:
    """For a request that is refused before it is routed."""
    routes = [
        (re.compile(re.sub(r"\{[^}]*\}", ".+", route.path_format)), route.path_format)
        for route in sorted(app.routes, key=lambda x: ("{" in x.path, -x.path.count("/")))
    ]

    def find(path: str) -> str:
        path = normalize_path(path[:512])  # as the router does
        return next((name for pattern, name in routes if pattern.fullmatch(path)), "other")

    return find


async def remember_keys(admission: AdmissionMiddleware, settings: ApiSettings) -> None:
    """Before these settings are in force, so that a key that gains a name never misses its own."""
    store = _state_of(admission).store
    await remember_names(store.files.database, key_owners(settings.api_keys, store.encryption_key))


def reconfigure(
    admission: AdmissionMiddleware, models: Sequence[ServedModel], settings: ApiSettings
) -> None:
    """Open requests go on with what they began with."""
    state = _state_of(admission)
    state.settings, state.batches.concurrency = settings, settings.batch_concurrency
    state.metrics.watch(models)
    state.recent.trim(settings.inspect_requests)
    admission.configure(models, settings)


async def drained(admission: AdmissionMiddleware, models: Sequence[ServedModel]) -> None:
    """Waits until no request uses these models, which are no longer served."""
    while admission.is_using(models):
        await asyncio.sleep(_POLL_SECONDS)
    await _state_of(admission).background.finished()


def _state_of(admission: AdmissionMiddleware) -> State:
    assert isinstance(admission.app, Litestar)
    return admission.app.state

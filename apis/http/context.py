"""One request, as its route sees it."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any, TypeVar

from litestar.connection import ASGIConnection
from litestar.types import Send

from tokenlane.apis.http import collector
from tokenlane.apis.http.auth import Tenant
from tokenlane.apis.http.dialect import Dialect
from tokenlane.apis.http.limits import too_large
from tokenlane.apis.http.settings import HttpSettings
from tokenlane.apis.observability.metrics import Metrics
from tokenlane.apis.observability.record import ModelObserver, RequestRecord
from tokenlane.pipeline.attachment import StoredFile, file_not_found
from tokenlane.pipeline.errors import ServerError
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.model import Task
from tokenlane.pipeline.request import Caller
from tokenlane.pipeline.selection import select_adapter, select_model
from tokenlane.pipeline.served_model import ServedModel
from tokenlane.pipeline.share import Share

T = TypeVar("T")
R = TypeVar("R")

# Takes an id, its owner and a number of bytes. It blocks, and reads little more than those.
ReadUpload = Callable[[str, str, int], StoredFile | None]

_INLINE_BYTES = 64 << 10  # A body this small is read sooner than a thread wakes.


class RequestContext(RequestRecord):
    """Gives a route its limits and its model. It lives from the headers to the reply's end.

    It keeps the models and the settings that it began with.
    """

    def __init__(
        self,
        request_id: str,
        dialect: Dialect,
        models: Sequence[ServedModel],
        settings: HttpSettings,
        metrics: Metrics,
        send: Send,
        read_upload: ReadUpload,
    ) -> None:
        super().__init__(request_id, metrics, log_prompts=settings.log_prompts)
        self.send = send  # straight to the connection, for the chunks of a stream
        self.dialect, self.settings, self.limits = dialect, settings, settings.limits
        self.caller, self.cache_salt = Caller(), ""
        self.detailed = settings.inspect_requests > 0
        self.body_bytes = 0
        self.usage: Json = {}  # of a whole reply, which may be too long to decode again
        self.work: asyncio.Task[None] | None = None
        self.served = self.models = models  # all, and those that its key may use
        self.tenant, self._within_quota = Tenant(), False
        self._read_upload, self._upload_bytes = read_upload, 0
        self._allowance = 0

    def belong_to(self, tenant: Tenant, api: str, batch: str) -> None:
        self.tenant, self.owner, self.key_name = tenant, tenant.owner, tenant.name
        self.caller = Caller(tenant.name, self.id, api, batch)
        self.models = [model for model in self.served if tenant.may_use(model.name)]

    def take_tokens(self, count: int, *, of_prompt: bool = False) -> None:
        """Only its first prompt can be refused. A batch runs on what is spare, and is free."""
        if not self.caller.batch:
            self.tenant.quota.take_tokens(count, check=of_prompt and not self._within_quota)
            self._within_quota = True

    def add_salt(self, given: str) -> None:
        # A lone key has nobody to hide from, and for some engines a salt means no cache at all.
        owner = self.owner if len(self.settings.api_keys) > 1 else ""
        if owner or given:
            self.cache_salt = blake2b(
                given.encode(), key=owner.encode(), digest_size=16
            ).hexdigest()

    def model(
        self, name: str | None, task: Task | None = None, adapter: str | None = None
    ) -> ServedModel:
        """Working for this request."""
        model = select_model(self.models, name, task)
        if adapter:
            model = select_adapter(self.models, model, adapter)
        self.model_name, observer = model.name, ModelObserver(self, model.name)
        observer.caller, observer.cache_salt = self.caller, self.cache_salt
        observer.keeps_secrets = not self.settings.inspect
        observer.share = Share(self.owner, self.tenant.weight, background=bool(self.caller.batch))
        observer.token_limit = self.limits.counted_tokens
        observer.most_generations = self.limits.generations
        return replace(model, observer=observer)

    def read_file(self, file_id: str, param: str) -> StoredFile:
        """The uploads that a request names may be as large together as its body."""
        most = self.limits.body_bytes()
        room = most - self._upload_bytes
        if (stored := self._read_upload(file_id, self.owner, room)) is None:
            raise file_not_found(file_id, param)
        if len(stored.data) > room:
            raise too_large(f"With `{param}`, the size of the files", most, "body_size")
        self._upload_bytes += len(stored.data)
        return stored

    async def read(self, reader: Callable[[T], R], value: T, size: int = 0) -> R:
        """Off the event loop, if the body is large, or `size` is."""
        small = max(self.body_bytes, size) <= _INLINE_BYTES
        return reader(value) if small else await asyncio.to_thread(reader, value)

    def expect_values(self, count: int) -> None:
        """Before its body is decoded."""
        self._allowance += collector.allow_for(count)

    def interrupt(self) -> None:
        self.failure = shutting_down()
        if self.work:
            self.work.cancel()

    def close(self) -> None:
        """Breaks the cycles in which a body would wait for the collector, which counts no bytes."""
        del self.send
        if failure := self.failure:
            failure.__traceback__ = failure.__context__ = failure.__cause__ = None
        if self._allowance:
            collector.withdraw(self._allowance)


def shutting_down() -> ServerError:
    return ServerError("The server is shutting down.", code="shutting_down", status=503)


def context_of(connection: ASGIConnection[Any, Any, Any, Any]) -> RequestContext:
    context: RequestContext = connection.scope["state"]["context"]
    return context

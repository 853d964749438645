"""Pooled HTTP connections to an engine, and its failures in our terms."""

import math
import re
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
from msgspec import Meta

from tokenlane.pipeline.errors import ConfigError, ContextOverflow, RequestError, ServerError
from tokenlane.pipeline.processor import Options

T = TypeVar("T")
Seconds = Annotated[float, Meta(gt=0, le=86400)]

_CONNECT_SECONDS = 5
_IDLE_SECONDS = 4  # All three engines close an idle connection after five.
_MOST_ERROR_BYTES = 1 << 16
_OVERFLOW = re.compile(
    r"(exceed|maximum|longer than).*(context|model length)|context.*(exceed|maximum)"
)
_MOST_MESSAGE_LENGTH = 500


class RemoteOptions(Options, frozen=True, kw_only=True):
    url: str
    api_key: str | None = None
    model: Annotated[str, Meta(min_length=1)] | None = None  # its name there; default: as listed
    first_token_timeout: Seconds = 300
    queue_places: Annotated[int, Meta(ge=1)] = 16  # in its queue, for each of several tenants
    token_timeout: Seconds = 60

    def __repr__(self) -> str:
        return "RemoteOptions(...)"  # It holds a key.


class EngineFault(Exception):
    """What an engine answered instead of tokens, with the HTTP status that it gave or meant."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @classmethod
    def read(cls, error: Any, status: int = 500) -> "EngineFault":
        """From any of the engines' shapes: a text, or an object, bare or under `error`."""
        while isinstance(error, dict) and error.get("error"):
            error = error["error"]
        if not isinstance(error, dict):
            return cls(status, str(error))
        code = error.get("code")
        status = code if isinstance(code, int) and 400 <= code < 600 else status
        return cls(status, str(error.get("message") or error.get("detail") or error))


class Unreachable(EngineFault):
    """There is no connection to the engine."""

    def __init__(self, error: Exception) -> None:
        """The error's own message has the engine's address, which is not for clients."""
        cause = ""
        if isinstance(error, aiohttp.ClientConnectorDNSError):
            cause = " (its host name is unknown)"
        elif isinstance(error, aiohttp.ClientSSLError):
            cause = " (TLS failed)"
        super().__init__(503, f"it cannot be reached{cause}")


class Stalled(EngineFault):
    """The engine has said nothing for too long."""

    def __init__(self, seconds: float) -> None:
        super().__init__(504, f"it sent no token for {seconds:g} seconds")
        self.seconds = seconds


class UpstreamClient:
    """Sends an engine its key, and keeps that key out of all that it shows."""

    def __init__(self, options: RemoteOptions, context_length: int) -> None:
        self.context_length = context_length  # until the engine has said its own
        self.url = _read_url(options.url)
        self._key = (options.api_key or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError("`api_key` must be printable ASCII, on one line")
        self.heard_at = -math.inf  # when any stream last gave a token, on the event loop's clock
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def send(self, route: str, body: bytes | None = None) -> aiohttp.ClientResponse:
        """A successful response, which the caller must close. Raises `EngineFault`."""
        method = "GET" if body is None else "POST"
        try:
            response = await self._pool().request(
                method, self.url + route, data=body, allow_redirects=False
            )
            if response.status == 200:
                return response
            async with response:
                answer = b""
                while more := await response.content.read(_MOST_ERROR_BYTES - len(answer)):
                    answer += more
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise Unreachable(error) from error
        except aiohttp.ClientError as error:
            raise EngineFault(502, "it sent no HTTP answer") from error
        try:
            fault = EngineFault.read(msgspec.json.decode(answer), response.status)
        except msgspec.DecodeError:
            fault = EngineFault(response.status, f"HTTP {response.status} {response.reason}")
        fault.status = response.status
        raise fault

    async def ask(self, route: str, kind: type[T], body: object = None) -> T | None:
        """None if the engine, or a router before it, does not offer that."""
        try:
            async with await self.send(route, msgspec.json.encode(body) if body else None) as found:
                return msgspec.json.decode(await found.read(), type=kind)
        except aiohttp.ClientError as error:
            raise EngineFault(502, "its answer broke off") from error
        except msgspec.DecodeError:
            return None
        except EngineFault as fault:
            if fault.status in (400, 404, 405, 422, 501):
                return None
            raise

    def quote(self, fault: EngineFault) -> str:
        """Its message, fit to be shown: some servers repeat the key that they refuse."""
        message = str(fault).replace(self._key, "***") if self._key else str(fault)
        return " ".join(message.split())[:_MOST_MESSAGE_LENGTH].rstrip(".")

    def for_client(self, fault: EngineFault) -> RequestError:
        cause = self.quote(fault)
        if fault.status in (400, 413, 422):
            if _OVERFLOW.search(cause):
                return ContextOverflow(self.context_length, f"the engine refused: {cause}")
            return RequestError(f"The engine refused the request: {cause}.")
        if fault.status == 429:
            return RequestError(f"The engine is busy: {cause}.", code="engine_busy", status=429)
        codes = {503: "engine_unavailable", 504: "engine_timeout"}
        return ServerError(
            f"The model's engine failed: {cause}.",
            code=codes.get(fault.status, "engine_error"),
            status=fault.status if fault.status in codes else 502,
        )

    def _pool(self) -> aiohttp.ClientSession:
        if self._session is None:
            key = {"Authorization": f"Bearer {self._key}"} if self._key else {}
            self._session = aiohttp.ClientSession(
                # The engine does the queueing, so a limit here would only starve its batches.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
                headers={"Content-Type": "application/json", "Accept-Encoding": "identity", **key},
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._session


def _read_url(url: str) -> str:
    """Faults never quote it, since it may hold a password."""
    try:
        parts = urlsplit(url.strip())
        sound = parts.scheme in ("http", "https") and parts.port != 0 and bool(parts.hostname)
        (parts.hostname or "").encode("idna")
    except ValueError:
        sound = False
    if not sound or " " in parts.netloc:
        raise ConfigError("`url` must look like http://HOST:PORT")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ConfigError("`url` can hold no password and no query; give a key as `api_key`")
    # OpenAI clients are given the address with /v1, but the token routes are beside it.
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"

"""Log lines that carry the request's id, and none of its text."""

import json
import logging
import select
import sys
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from tokenlane.apis.observability.settings import ObservabilitySettings

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def log_fields(**fields: Any) -> dict[str, Any]:
    """For the `extra` of a logging call."""
    return {"fields": fields}


def stderr_has_room() -> bool:
    """A pipe that nobody reads fills up, and writing to it would then stop the whole server."""
    try:
        return bool(select.select([], [sys.stderr], [], 0)[1])
    except (OSError, ValueError, TypeError):  # It is no file.
        return True


def configure_logging(settings: ObservabilitySettings) -> None:
    automatic = "text" if sys.stderr.isatty() else "json"
    kind = automatic if settings.log_format == "auto" else settings.log_format
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: stderr_has_room())
    handler.setFormatter(_Formatter(as_json=kind == "json", secrets=settings.log_prompts))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("tokenlane").setLevel(logging.INFO)


class _Formatter(logging.Formatter):
    """JSON or text. It shows an exception's message only with `secrets`."""

    def __init__(self, *, as_json: bool, secrets: bool) -> None:
        super().__init__()
        self._as_json, self._secrets = as_json, secrets

    def format(self, record: logging.LogRecord) -> str:
        given = {"request_id": request_id.get(), **getattr(record, "fields", {})}
        fields = {name: value for name, value in given.items() if value is not None}
        error = record.exc_info and record.exc_info[1]
        trace = self._trace(error) if error else ""
        if not self._as_json:
            pairs = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
            return (
                f"{record.levelname} {record.name}: {record.getMessage()}{pairs}\n{trace}".strip()
            )
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        return json.dumps(line | fields | ({"traceback": trace} if trace else {}))

    def _trace(self, error: BaseException) -> str:
        """An exception's own message may quote a prompt."""
        if self._secrets:
            return "".join(traceback.format_exception(error))
        frames = "".join(traceback.format_tb(error.__traceback__))
        return f"{frames}{type(error).__qualname__} (set `server.log_prompts` to see its message)"

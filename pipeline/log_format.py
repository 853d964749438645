"""The one shape of a log line, in the server and in the processes that it starts."""

import json
import logging
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime

JSON_VARIABLE = "TOKENLANE_JSON_LOG"  # set by the server, for its children

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def adopt_library_logs() -> None:
    """On import they add handlers of their own, which write plain text."""
    logging.captureWarnings(True)
    for name in ("huggingface_hub", "transformers"):
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True


class LogFormatter(logging.Formatter):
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

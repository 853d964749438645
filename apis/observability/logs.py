"""Log lines that carry the request's id, and none of its text."""

import logging
import os
import select
import sys
from typing import Any

from huggingface_hub.utils.tqdm import disable_progress_bars

from tokenlane.apis.observability.settings import ObservabilitySettings
from tokenlane.pipeline.log_format import JSON_VARIABLE, LogFormatter, adopt_library_logs
from tokenlane.pipeline.log_format import request_id as request_id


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
    handler.setFormatter(LogFormatter(as_json=kind == "json", secrets=settings.log_prompts))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("tokenlane").setLevel(logging.INFO)
    if kind == "json":
        os.environ.update(
            {JSON_VARIABLE: "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
        )
        disable_progress_bars()  # It has already read the environment, as children have yet to.
        adopt_library_logs()

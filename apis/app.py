"""The HTTP application."""

import time
from collections.abc import Sequence

from litestar import Litestar
from litestar.datastructures import State

from tokenlane.apis.body import MAX_BODY_BYTES
from tokenlane.apis.chat.encoder import ReasoningField
from tokenlane.apis.chat.route import create_chat_completion
from tokenlane.apis.completions.route import create_completion
from tokenlane.apis.errors import error_response
from tokenlane.apis.models import health, list_models, retrieve_model
from tokenlane.apis.tokens import detokenize, tokenize
from tokenlane.pipeline.served import ServedModel


def create_app(models: Sequence[ServedModel], reasoning_field: ReasoningField = "both") -> Litestar:
    return Litestar(
        route_handlers=[
            create_chat_completion,
            create_completion,
            list_models,
            retrieve_model,
            health,
            tokenize,
            detokenize,
        ],
        state=State(
            {"models": models, "started": int(time.time()), "reasoning_field": reasoning_field}
        ),
        exception_handlers={Exception: error_response},
        request_max_body_size=MAX_BODY_BYTES,
        openapi_config=None,
        logging_config=None,
    )

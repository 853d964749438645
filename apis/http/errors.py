"""Any failure as an error reply, in its route's dialect."""

import logging
from typing import Any

from litestar import Request, Response
from litestar.exceptions import HTTPException

from tokenlane.apis.http.context import context_of
from tokenlane.pipeline.errors import RequestError, ServerError

logger = logging.getLogger(__name__)


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("A request failed", exc_info=error)
    return ServerError("The server failed on this request. Its log has the details.")


def error_response(request: Request[Any, Any, Any], error: Exception) -> Response[Any]:
    headers = error.headers if isinstance(error, HTTPException) else None
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
        error = RequestError(message, status=error.status_code)
    context = context_of(request)
    refusal = context.failure = as_request_error(error)
    return Response(
        context.dialect.error_body(refusal), status_code=refusal.status, headers=headers
    )

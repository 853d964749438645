"""Where the inspector is off, no other route may give away what an operator put in a prompt."""

from collections.abc import Sequence

from tokenlane.apis.http.body import HttpRequest
from tokenlane.apis.http.inspection import may_inspect
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.request import InputRequest
from tokenlane.pipeline.served_model import ServedModel


def hides_chats(request: HttpRequest, model: ServedModel, *, generating: bool) -> bool:
    """Middleware can add to a prompt too, but runs only to generate."""
    private = "chat" in model.private_chains or (generating and bool(model.middleware.steps))
    return private and not may_inspect(request)


def hides_raw_prompt(
    request: HttpRequest, model: ServedModel, given: str | Sequence[int], prepared: InputRequest
) -> bool:
    """One that is still as its client sent it has nothing to hide."""
    if may_inspect(request) or not (model.private_chains - {"chat"} or model.middleware.steps):
        return False
    if isinstance(given, str):
        return prepared.prompt is not None and str(prepared.prompt) != given
    return prepared.token_ids not in (None, given)


def hidden_prompt(param: str) -> RequestError:
    message = f"`{param}` would show what this server adds to a prompt (see `server.inspect`)."
    return RequestError(message, param=param, code="prompt_is_private", status=403)

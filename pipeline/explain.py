"""What each input processor did to a request."""

import msgspec

from tokenlane.pipeline.chain import run_processor
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.request import InputRequest
from tokenlane.pipeline.served_model import ServedModel


def explain(model: ServedModel, request: InputRequest) -> Json:
    """Prepares the request as a trial, here rather than in the preprocess pool."""
    request.trial = True
    model.apply_caller_settings(request)
    model.read_attachments(request, explain=True)
    model.chain_for(request).run(request, explain=True)
    run_processor("constrain", model.constrain, request, explain=True)
    constraint = request.constraint and msgspec.json.decode(request.constraint.grammars[0])
    return preparation(request) | {"constraint": constraint}


def preparation(request: InputRequest) -> Json:
    """As far as it got."""
    return {
        "prompt": str(request.prompt),
        "token_ids": request.token_ids,
        "steps": [
            {"name": x.processor, "milliseconds": round(x.seconds * 1000, 3), "changes": x.changes}
            for x in request.timings
        ],
    }

from litestar import post
from litestar.datastructures import State
from litestar.types import ASGIApp

from tokenlane.apis.body import HttpRequest, read_fields
from tokenlane.apis.completions.encoder import CompletionEncoder
from tokenlane.apis.completions.request import read_completion
from tokenlane.apis.transport import respond
from tokenlane.pipeline.served import select_model


@post("/v1/completions", status_code=200)
async def create_completion(request: HttpRequest, state: State) -> ASGIApp:
    body, prompts = read_completion(await read_fields(request))
    model = select_model(state.models, body.model, "generate")
    return respond(
        lambda: model.generate(prompts, body.n),
        lambda reply: CompletionEncoder(model, body, reply),
        stream=body.stream,
    )

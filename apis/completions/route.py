from litestar import post
from litestar.types import ASGIApp

from tokenlane.apis.body import HttpRequest, read_fields
from tokenlane.apis.call import call_of
from tokenlane.apis.completions.encoder import CompletionEncoder
from tokenlane.apis.completions.request import CompletionBody, read_completion
from tokenlane.apis.transport import respond


@post("/v1/completions", status_code=200, opt={"body": CompletionBody})
async def create_completion(request: HttpRequest) -> ASGIApp:
    body, prompts = await call_of(request).read(read_completion, await read_fields(request))
    model = call_of(request).model(body.model, "generate")
    return respond(
        lambda: model.generate(prompts, body.n),
        lambda reply: CompletionEncoder(model, body, reply),
        stream=body.stream,
    )

from collections.abc import Sequence

from litestar import post
from litestar.types import ASGIApp

from tokenlane.apis.http.body import HttpRequest
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.replies import respond
from tokenlane.apis.openai.common.fields import check_copies, read_fields
from tokenlane.apis.openai.common.privacy import hidden_prompt, hides_raw_prompt
from tokenlane.apis.openai.completions.encoder import CompletionEncoder
from tokenlane.apis.openai.completions.request import CompletionBody, read_completion
from tokenlane.pipeline.request import Completion


@post("/v1/completions", status_code=200, opt={"body": CompletionBody})
async def create_completion(request: HttpRequest) -> ASGIApp:
    fields = await read_fields(request)
    body, prompts = await context_of(request).read(read_completion, fields)
    model = context_of(request).model(body.model, "generate", body.lora_path)
    await check_copies(request, fields, model, body.n)
    # Copies, since a plugin may change a list of ids in place.
    given = [x.payload.prompt[:] for x in prompts if isinstance(x.payload, Completion)]

    async def check(prompt: int, text: str, ids: Sequence[int]) -> None:
        if await hides_raw_prompt(request, model, given[prompt], text, ids):
            raise hidden_prompt("echo" if body.echo else "prompt_logprobs")

    return respond(
        lambda: model.generate(prompts, body.n),
        lambda reply: CompletionEncoder(model, body, reply, check),
        stream=body.stream,
    )

from litestar import post
from litestar.types import ASGIApp

from tokenlane.apis.http.body import HttpRequest
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.replies import respond
from tokenlane.apis.openai.common.fields import check_copies, read_fields
from tokenlane.apis.openai.common.privacy import hidden_prompt, hides_raw_prompt
from tokenlane.apis.openai.completions.encoder import CompletionEncoder
from tokenlane.apis.openai.completions.request import CompletionBody, read_completion
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.request import Completion


@post("/v1/completions", status_code=200, opt={"body": CompletionBody})
async def create_completion(request: HttpRequest) -> ASGIApp:
    fields = await read_fields(request)
    body, prompts = await context_of(request).read(read_completion, fields)
    model = context_of(request).model(body.model, "generate", body.lora_path)
    await check_copies(request, fields, model, body.n)
    given = [x.payload.prompt for x in prompts if isinstance(x.payload, Completion)]

    async def start() -> Reply:
        reply = await model.generate(prompts, body.n)
        if body.echo or body.prompt_logprobs is not None:
            for prompt, choice in zip(given, reply.choices[:: body.n], strict=True):
                if hides_raw_prompt(request, model, prompt, choice.request):
                    reply.close()
                    raise hidden_prompt("echo" if body.echo else "prompt_logprobs")
        return reply

    return respond(
        start,
        lambda reply: CompletionEncoder(model, body, reply),
        stream=body.stream,
    )

from litestar import post
from litestar.datastructures import State
from litestar.types import ASGIApp

from tokenlane.apis.http.body import HttpRequest
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.replies import respond
from tokenlane.apis.openai.chat.encoder import ChatEncoder
from tokenlane.apis.openai.chat.request import ChatBody, read_chat
from tokenlane.apis.openai.common.fields import check_copies, read_fields
from tokenlane.apis.openai.common.privacy import hidden_prompt, hides_chats


@post("/v1/chat/completions", status_code=200, opt={"body": ChatBody})
async def create_chat_completion(request: HttpRequest, state: State) -> ASGIApp:
    fields = await read_fields(request)
    body, chat = await context_of(request).read(read_chat, fields)
    model = context_of(request).model(body.model, "generate", body.lora_path)
    if body.prompt_logprobs is not None and hides_chats(request, model, generating=True):
        raise hidden_prompt("prompt_logprobs")
    await check_copies(request, fields, model, body.n)
    return respond(
        lambda: model.generate([chat], body.n),
        lambda reply: ChatEncoder(model, body, reply, state.settings.reasoning_field),
        stream=body.stream,
    )

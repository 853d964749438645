from litestar import post
from litestar.datastructures import State
from litestar.types import ASGIApp

from tokenlane.apis.body import HttpRequest, read_fields
from tokenlane.apis.call import call_of
from tokenlane.apis.chat.encoder import ChatEncoder
from tokenlane.apis.chat.request import ChatBody, read_chat
from tokenlane.apis.transport import respond


@post("/v1/chat/completions", status_code=200, opt={"body": ChatBody})
async def create_chat_completion(request: HttpRequest, state: State) -> ASGIApp:
    body, chat = await call_of(request).read(read_chat, await read_fields(request))
    model = call_of(request).model(body.model, "generate")
    return respond(
        lambda: model.generate([chat], body.n),
        lambda reply: ChatEncoder(model, body, reply, state.settings.reasoning_field),
        stream=body.stream,
    )

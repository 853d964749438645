"""One request in its conversation: from the body and the stored history to an `InputRequest`."""

import secrets
import time

from tokenlane.apis.http.body import extra_fields, invalid
from tokenlane.apis.openai.common.engine_fields import engine_fields
from tokenlane.apis.openai.responses import conversation, items
from tokenlane.apis.openai.responses.request import ResponseBody
from tokenlane.apis.openai.responses.sealing import Sealer
from tokenlane.apis.openai.responses.tools import Tools
from tokenlane.apis.openai.store.chains import ChainNode, Item
from tokenlane.apis.openai.store.conversations import Addition
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.reply import Reply
from tokenlane.pipeline.request import Chat, InputRequest, Message
from tokenlane.pipeline.served_model import ServedModel


class ResponseJob:
    """What one response is made from. Building it may be slow, and raises any refusal."""

    def __init__(
        self,
        model: ServedModel,
        body: ResponseBody,
        fields: Json,
        inputs: list[ChainNode],
        sealer: Sealer,
        owner: str = "",
    ) -> None:
        self.model, self.body, self.inputs, self.owner = model, body, inputs, owner
        given = 1 if isinstance(body.input, str) else len(body.input)
        own = [node.item for node in inputs[len(inputs) - given :]]
        self.compacts = body.generates and bool(own) and own[-1]["type"] == items.TRIGGER
        # After a warm-up, the same input comes again.
        joined = body.conversation_id if body.generates else None
        self.addition = Addition(joined, own) if joined else None
        history = "conversation" if body.conversation_id else "previous_response_id"
        placed = conversation.unpack([node.item for node in inputs], sealer, given, history)
        self.items: list[Item] = [item for _, item in placed]
        self.tools = Tools(body.tools, self.items)
        messages = conversation.as_messages(placed, sealer)
        effort = conversation.updated(self.items, "reasoning", "effort")
        text_format = conversation.updated(self.items, "text", "format")
        if body.instructions:
            messages.insert(0, Message(role="system", content=body.instructions))
        if not (messages or body.generates):  # Its tools are still worth computing.
            messages.append(Message(role="user", content=""))
        if not messages:
            raise invalid("input", "it holds no message")
        functions = self.tools.functions
        chat = Chat(
            messages=messages,
            tools=functions or None,
            template_arguments=body.chat_template_kwargs,
            reasoning_effort=effort or body.reasoning.effort,
            truncate=body.truncation == "auto",
        )
        sampling = body.sampling(logprobs=body.top_logprobs if body.wants_logprobs else None)
        sampling.max_tokens = body.max_output_tokens or sampling.max_tokens
        if not body.generates:
            sampling.max_tokens = sampling.min_tokens = 0
        output = body.output(fields, ("text.format", text_format or body.text.format or {}))
        output.parallel_tool_calls = body.parallel_tool_calls
        output.max_tool_calls = body.max_tool_calls
        self.tools.choose(body.tool_choice, functions, output)
        self.request = InputRequest(
            payload=chat,
            sampling=sampling,
            output=output,
            extra=extra_fields(fields, body),
            engine_fields=engine_fields(fields),
        )

    async def start(self) -> Reply:
        try:
            return await self.model.generate([self.request], confirm=not self.body.background)
        except RequestError as error:
            if error.param and error.param.startswith("messages"):
                error.param = "input"
            raise

    def count_tokens(self, request: InputRequest | None = None) -> int:
        return self.model.count_tokens((request or self.request).copy())

    def blank_response(self) -> Json:
        """With every field that the OpenAI SDK or the Open Responses specification requires."""
        body, defaults = self.body, self.model.info.sampling_defaults
        text_format = body.text.format or {"type": "text"}
        if text_format.get("type") == "json_schema":
            text_format = {"name": "response", "description": None, "strict": False} | {
                key: value for key, value in text_format.items() if value is not None
            }
        choice = "required" if body.tool_choice == "any" else body.tool_choice
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            choice = {"mode": "auto"} | choice
        return {
            "id": f"resp_{secrets.token_hex(20)}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "queued" if body.background else "in_progress",
            "model": self.model.name,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "tools": self.tools.echo,
            "tool_choice": choice,
            "text": {"format": text_format}
            | ({"verbosity": body.text.verbosity} if body.text.verbosity else {}),
            "reasoning": {
                "effort": body.reasoning.effort,
                "summary": body.reasoning.summary if body.wants_summary else None,
            },
            "temperature": defaults.temperature if body.temperature is None else body.temperature,
            "top_p": defaults.top_p if body.top_p is None else body.top_p,
            "service_tier": "default",
            **({"conversation": {"id": body.conversation_id}} if body.conversation_id else {}),
            **{name: getattr(body, name) for name in _ECHOED},
        }


_ECHOED = (
    *("previous_response_id", "instructions", "truncation", "parallel_tool_calls", "top_logprobs"),
    *("presence_penalty", "frequency_penalty", "max_output_tokens", "max_tool_calls", "store"),
    *("background", "metadata", "safety_identifier", "prompt_cache_key", "user"),
)

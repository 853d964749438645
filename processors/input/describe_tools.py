"""Tools for a model whose template has no place for them."""

from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.prompt import join_texts
from tokenlane.pipeline.request import INSTRUCTING_ROLES, InputRequest, Message, ToolCall
from tokenlane.processors.formats.arguments import dump
from tokenlane.processors.formats.detection import tool_format_of
from tokenlane.processors.templates.model_templates import ModelTemplates

_EXAMPLE = ToolCall(id="a1B2c3D4e", name="function_name", arguments={"parameter_name": "value"})


def ignores_tools(model: ModelInfo) -> bool:
    probed = ModelTemplates(model).for_tools
    return probed is not None and not probed.profile.reads_tools


class DescribeTools(InputProcessor):
    """Describes the tools, and how to call them, in the system message."""

    stage = InputStage.MESSAGES
    chains = ("chat",)

    def __init__(self, options: Options, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._needed = ignores_tools(model)
        self._format = tool_format_of(model)
        self._example = self._format.layouts[0].write([_EXAMPLE])
        plain = ModelTemplates(model).plain
        self._has_system = plain is not None and plain.profile.system == "always"

    def notes(self) -> list[str]:
        if not self._needed:
            return ["does nothing, since the template takes tools itself"]
        return [f"the template ignores tools, so they are described in {self._format.name} format"]

    def process(self, request: InputRequest) -> None:
        chat = request.chat
        if not (self._needed and chat.tools):
            return
        description = join_texts(
            "\n",
            "You can call these functions, each described by a JSON Schema:",
            *map(dump, chat.tools),
            "\nTo call a function, write the following with its name and arguments. You will then "
            "be given the result.",
            self._example,
        )
        chat.tools, first = None, chat.messages[0]
        if first.role in INSTRUCTING_ROLES:
            first.content = join_texts("\n\n", first.text, description)
        elif first.role == "user" and not self._has_system:
            first.content = join_texts("\n\n", description, first.text)
        else:
            chat.messages.insert(0, Message(role="system", content=description))

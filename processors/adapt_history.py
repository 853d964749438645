"""Fits a conversation to what the model's template can render."""

import re

from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.request import InputRequest


class AdaptHistory(InputProcessor):
    stage = InputStage.MESSAGES
    chains = ("chat",)

    def __init__(self, options: Options, model: ModelInfo) -> None:
        super().__init__(options, model)
        source = model.chat_templates.get("default", "")
        self._knows_developer = bool(re.search(r"""["']developer["']""", source))

    def process(self, request: InputRequest) -> None:
        for message in request.chat.messages:
            if message.role == "developer" and not self._knows_developer:
                message.role = "system"
            if message.content is None:
                message.content = ""

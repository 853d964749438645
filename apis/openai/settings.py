"""Where clients disagree about OpenAI's shapes, the spellings that an operator can choose."""

from typing import Literal

ReasoningField = Literal["both", "reasoning_content", "reasoning"]
ReasoningEvents = Literal["openai", "open_responses"]

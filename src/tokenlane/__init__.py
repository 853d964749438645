"""Tokenlane, an OpenAI-compatible LLM server.

These names and `tokenlane.testing` are the API for plugins; docs/plugins.md describes them. Every
other module is internal.
"""

from tokenlane.pipeline.errors import ConfigError, RequestError, ServerError
from tokenlane.pipeline.events import (
    Event,
    Finished,
    FinishReason,
    Logprobs,
    PromptLogprobs,
    Reasoning,
    Text,
    Token,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from tokenlane.pipeline.executor import (
    Capabilities,
    EncodingRequest,
    Executor,
    GenerationRequest,
    Step,
    StepStream,
)
from tokenlane.pipeline.image import Image
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import (
    InputProcessor,
    InputStage,
    Options,
    OutputProcessor,
    OutputStage,
    OutputStream,
)
from tokenlane.pipeline.prompt import MarkedText, Span
from tokenlane.pipeline.request import (
    Chat,
    Completion,
    Embedding,
    InputRequest,
    Message,
    TextPart,
    ToolCall,
)
from tokenlane.processors.formats.arguments import JsonArguments, KeywordArguments
from tokenlane.processors.formats.bodies import JsonBody, NamedBody
from tokenlane.processors.formats.reasoning_format import ReasoningFormat
from tokenlane.processors.formats.tagged import TaggedArguments
from tokenlane.processors.formats.tool_format import Layout, ToolFormat
from tokenlane.processors.text.replacing import Replacing

__all__ = [
    "Capabilities",
    "Chat",
    "Completion",
    "ConfigError",
    "Embedding",
    "EncodingRequest",
    "Event",
    "Executor",
    "FinishReason",
    "Finished",
    "GenerationRequest",
    "Image",
    "InputProcessor",
    "InputRequest",
    "InputStage",
    "JsonArguments",
    "JsonBody",
    "KeywordArguments",
    "Layout",
    "Logprobs",
    "MarkedText",
    "Message",
    "ModelInfo",
    "NamedBody",
    "Options",
    "OutputProcessor",
    "OutputStage",
    "OutputStream",
    "PromptLogprobs",
    "Reasoning",
    "ReasoningFormat",
    "Replacing",
    "RequestError",
    "ServerError",
    "Span",
    "Step",
    "StepStream",
    "TaggedArguments",
    "Text",
    "TextPart",
    "Token",
    "ToolCall",
    "ToolCallArguments",
    "ToolCallEnd",
    "ToolCallStart",
    "ToolFormat",
]

"""Tokenlane, an OpenAI-compatible LLM server.

These names and `tokenlane.testing` are the API for plugins; docs/plugins.md describes them. Every
other module is internal.
"""

from tokenlane.pipeline.collected import collect
from tokenlane.pipeline.errors import ConfigError, RequestError, ServerError
from tokenlane.pipeline.events import (
    Annotation,
    Citation,
    Event,
    Finished,
    FinishReason,
    Logprobs,
    PromptLogprobs,
    Reasoning,
    Refusal,
    Text,
    Token,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
    Usage,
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
from tokenlane.pipeline.middleware import Generate, Middleware
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import (
    Ending,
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
    OutputFormat,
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
    "Annotation",
    "Capabilities",
    "Chat",
    "Citation",
    "Completion",
    "ConfigError",
    "Embedding",
    "EncodingRequest",
    "Ending",
    "Event",
    "Executor",
    "FinishReason",
    "Finished",
    "Generate",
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
    "Middleware",
    "ModelInfo",
    "NamedBody",
    "Options",
    "OutputFormat",
    "OutputProcessor",
    "OutputStage",
    "OutputStream",
    "PromptLogprobs",
    "Reasoning",
    "ReasoningFormat",
    "Refusal",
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
    "Usage",
    "collect",
]

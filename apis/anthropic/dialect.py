"""Anthropic's manners."""

from tokenlane.apis.openai.dialect import OpenAiDialect


class AnthropicDialect(OpenAiDialect):
    """For the Messages API."""

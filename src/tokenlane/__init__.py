"""Tokenlane, an OpenAI-compatible LLM server."""

"""The page at `/`: what is served, and a request to begin with."""

import json
import shlex
from html import escape
from typing import Any

from litestar import MediaType, Response, get

from tokenlane.apis.http.body import HttpRequest
from tokenlane.apis.http.context import context_of
from tokenlane.apis.http.inspection import may_inspect
from tokenlane.apis.openai.dialect import OpenAiDialect
from tokenlane.pipeline.served_model import ServedModel

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tokenlane</title>
<link rel="icon" href="data:,">
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; }
body { max-width: 52em; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere; }
h2 { margin-bottom: 0; font-size: 1.1em; }
pre { padding: 0.8em; background: #8882; border-radius: 6px; white-space: pre-wrap; }
</style>
<h1>Tokenlane</h1>
"""
_TASKS = {
    "generate": "Generates text",
    "embed": "Embeds",
    "rerank": "Reranks",
    "classify": "Classifies",
    "transcribe": "Transcribes speech",
}


class PageDialect(OpenAiDialect):
    """For pages. A browser then asks for a password, which is the key."""

    challenge = b'Basic realm="Tokenlane"'


@get("/")
async def home(request: HttpRequest) -> Response[str]:
    state, origin = request.app.state, f"{request.scope['scheme']}://{request.base_url.netloc}"
    links = {"/inspect": "Inspector"} if may_inspect(request) else {}
    links |= {"/v1/models": "Models", "/openapi.json": "OpenAPI"}
    links |= {"/health": "Health", "/metrics": "Metrics"}
    parts = [
        f"<p>Give an OpenAI client the base URL <code>{escape(origin)}/v1</code>.</p>",
        f"<nav>{' · '.join(f'<a href={path}>{name}</a>' for path, name in links.items())}</nav>",
    ]
    for model in context_of(request).models:
        context = model.executor.capabilities.context_length
        sample = sample_request(model, origin, keyed=bool(state.settings.api_keys))
        parts += [
            f"<h2>{escape(model.name)}</h2>",
            f"<p>{_TASKS[model.info.task]}, with a context of {context} tokens.</p>",
            f"<pre>{escape(sample)}</pre>",
        ]
    headers = {"Content-Security-Policy": _POLICY}
    return Response(_HEAD + "\n".join(parts), media_type=MediaType.HTML, headers=headers)


def sample_request(model: ServedModel, origin: str, *, keyed: bool) -> str:
    """As a shell command."""
    key = " -H 'Authorization: Bearer KEY'" if keyed else ""
    if model.info.task == "transcribe":
        url, name = map(shlex.quote, (f"{origin}/v1/audio/transcriptions", f"model={model.name}"))
        return f"curl {url}{key} \\\n  --form-string {name} -F file=@speech.wav"
    body: dict[str, Any]
    route, body = "completions", {"prompt": "Once upon a time", "max_tokens": 32}
    if model.info.task == "embed":
        route, body = "embeddings", {"input": "Hello!"}
    elif model.info.task == "rerank":
        route, body = "rerank", {"query": "Tides?", "documents": ["The moon pulls.", "Cats purr."]}
    elif model.info.task == "classify":
        route, body = "classify", {"input": "What a day!"}
    elif model.info.chat_templates:
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    url, data = map(shlex.quote, (f"{origin}/v1/{route}", json.dumps({"model": model.name} | body)))
    return f"curl {url} -H 'Content-Type: application/json'{key} \\\n  -d {data}"

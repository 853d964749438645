"""A Completions body, and its reading into one `InputRequest` per prompt."""

from copy import copy
from typing import Annotated, Any

from msgspec import Meta

from tokenlane.apis.http.body import convert, extra_fields, invalid, refuse_unsupported
from tokenlane.apis.openai.common.engine_fields import engine_fields
from tokenlane.apis.openai.common.generation import UNSUPPORTED, Alternatives, GenerationBody
from tokenlane.pipeline.request import Completion, InputRequest


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | Annotated[list[Any], Meta(min_length=1)]
    suffix: str | None = None
    echo: bool = False
    logprobs: Alternatives | bool | None = None
    add_special_tokens: bool = True

    @property
    def alternatives(self) -> int | None:
        """Some clients send the boolean of the Chat API."""
        if isinstance(self.logprobs, bool):
            return 0 if self.logprobs else None
        return self.logprobs


def read_completion(fields: dict[str, Any]) -> tuple[CompletionBody, list[InputRequest]]:
    refuse_unsupported(fields, UNSUPPORTED)
    body = convert(fields, CompletionBody)
    if body.echo and body.suffix:
        raise invalid("echo", "it cannot go with `suffix`")
    prompts = _prompts(body.prompt)
    output, requests = body.output(fields), []
    for index, prompt in enumerate(prompts):
        sampling = body.sampling(logprobs=body.alternatives, allow_no_tokens=body.echo)
        if body.echo and body.alternatives is not None:
            sampling.prompt_logprobs = max(body.alternatives, body.prompt_logprobs or 0)
        completion = Completion(
            prompt=prompt,
            suffix=None if body.echo else body.suffix,
            add_special_tokens=body.add_special_tokens,
        )
        requests.append(
            InputRequest(
                payload=completion,
                sampling=sampling,
                output=copy(output),
                extra=extra_fields(fields, body),
                engine_fields=engine_fields(fields, index, len(prompts)),
            )
        )
    return body, requests


def _prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt[0], int):
        return [convert(prompt, list[int], "prompt")]
    return convert(prompt, list[str | list[int]], "prompt")

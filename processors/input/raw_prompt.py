"""The render step of a completion or embedding chain."""

import re

from tokenlane.pipeline.errors import ConfigError, RequestError
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.prompt import MarkedText
from tokenlane.pipeline.request import Completion, Embedding, InputRequest

_SLOT = re.compile(r"\{(prefix|suffix)\}")


class RawPromptOptions(Options, frozen=True):
    fim_template: str | None = None  # holds `{prefix}` and `{suffix}`


class RawPrompt(InputProcessor):
    """Takes the prompt as it is, control tokens included."""

    stage = InputStage.RENDER
    chains = ("completion", "embedding")
    options_type = RawPromptOptions

    def __init__(self, options: RawPromptOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._template = options.fim_template
        if self._template is not None and len(set(_SLOT.findall(self._template))) != 2:
            raise ConfigError("`fim_template` must hold both {prefix} and {suffix}")

    def process(self, request: InputRequest) -> None:
        completion = request.payload
        if isinstance(completion, Embedding):
            self._embedding(request, completion)
            return
        assert isinstance(completion, Completion)
        prompt, suffix = completion.prompt, completion.suffix
        if isinstance(prompt, list):
            if suffix:
                raise RequestError("`suffix` needs a prompt in text, not in ids.", param="suffix")
            request.token_ids = prompt
            return
        if suffix is not None and self._template is not None:
            values = {"prefix": prompt, "suffix": suffix}
            prompt = _SLOT.sub(lambda slot: values[slot[1]], self._template)
        elif suffix:
            raise RequestError(
                "`suffix` needs a fill-in-the-middle template, and this model has none. The "
                "operator can set one with the `fim_template` option of `raw_prompt`.",
                param="suffix",
            )
        request.prompt = MarkedText.trusted(prompt)

    def _embedding(self, request: InputRequest, given: Embedding) -> None:
        if isinstance(given.prompt, list):
            request.token_ids = given.prompt[: given.limit(self.model.context_length)]
        elif given.prompt:
            text = self.model.text_prefix + given.prompt
            request.prompt = MarkedText.trusted(text.lower() if self.model.lowercase else text)

"""The render step of a completion or embedding chain."""

import re

from tokenlane.pipeline.errors import ConfigError, RequestError
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.processor import InputProcessor, InputStage, Options
from tokenlane.pipeline.prompt import MarkedText
from tokenlane.pipeline.request import Completion, Embedding, InputRequest
from tokenlane.processors.tokenization.embedding_prompts import asked_prompt
from tokenlane.processors.tokenization.fill_in_the_middle import fim_end_ids, fim_template

_SLOT = re.compile(r"\{(prefix|suffix)\}")


class RawPromptOptions(Options, frozen=True):
    fim_template: str | None = None  # holds `{prefix}` and `{suffix}`; default: by the vocabulary


class RawPrompt(InputProcessor):
    """Takes the prompt as it is, control tokens included."""

    stage = InputStage.RENDER
    chains = ("completion", "embedding")
    options_type = RawPromptOptions

    def __init__(self, options: RawPromptOptions, model: ModelInfo) -> None:
        super().__init__(options, model)
        self._template = options.fim_template
        if self._template is None:
            self._template = fim_template(model)
        elif len(set(_SLOT.findall(self._template))) != 2:
            raise ConfigError("`fim_template` must hold both {prefix} and {suffix}")
        self._ends = sorted(fim_end_ids(model, self._template or ""))

    def notes(self) -> list[str]:
        if names := [f"`{name}`" for name, text in self.model.prompts.items() if text]:
            return [f"`prompt_name` or `input_type` may choose a prompt: {', '.join(names)}"]
        bare = self.model.task != "generate" and not (self.model.folder / "modules.json").is_file()
        if bare and self.model.chat_templates:
            return ["texts are read without the chat template, unlike in sentence-transformers"]
        if self._template is None or self.options.fim_template or self.model.task != "generate":
            return []
        return [f"`suffix` is filled in with the vocabulary's tokens: {self._template}"]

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
        # Some clients send an empty suffix with every prompt, so only the operator makes it count.
        fills = suffix is not None if self.options.fim_template else bool(suffix)
        if fills and self._template is not None:
            values = {"prefix": prompt, "suffix": suffix or ""}
            prompt = _SLOT.sub(lambda slot: values[slot[1]], self._template)
            if not request.sampling.ignore_eos:
                request.sampling.stop_token_ids = [*request.sampling.stop_token_ids, *self._ends]
        elif suffix:
            raise RequestError(
                "`suffix` needs a fill-in-the-middle template, and this model's vocabulary has no "
                "tokens for one. The operator can set the `fim_template` option of `raw_prompt`.",
                param="suffix",
            )
        request.prompt = MarkedText.trusted(prompt)

    def _embedding(self, request: InputRequest, given: Embedding) -> None:
        asked = asked_prompt(request, self.model)
        prefix = self.model.text_prefix if asked is None else asked
        if isinstance(given.prompt, list):
            if asked:
                message = f"A named prompt needs `{given.param}` in text, not in ids."
                raise RequestError(message, param=given.param)
            request.token_ids = given.prompt[: given.limit(self.model.context_length)]
        elif given.prompt:
            request.prompt = MarkedText.trusted(prefix + given.prompt)
            request.unpooled_tokens = self.model.unpooled_tokens.get(prefix, 0)

"""A model's templates, each compiled and probed once for all the processors that need it."""

from collections.abc import Iterator
from functools import lru_cache

from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.request import Chat
from tokenlane.processors.templates.probe import probe
from tokenlane.processors.templates.probed_template import ProbedTemplate
from tokenlane.processors.templates.renderer import TemplateError


class ModelTemplates:
    """`plain` and `for_tools` are the same one, unless the model has a named list of them."""

    def __init__(self, model: ModelInfo) -> None:
        sources = model.chat_templates
        default = sources.get("default") or next(iter(sources.values()), None)
        tokens = tuple(sorted((name, str(token)) for name, token in model.special_tokens.items()))
        self.plain = None if default is None else _probe(default, tokens)
        self.for_tools = (
            _probe(sources["tool_use"], tokens) if "tool_use" in sources else self.plain
        )

    def __iter__(self) -> Iterator[ProbedTemplate]:
        return iter(dict.fromkeys(each for each in (self.plain, self.for_tools) if each))

    def choose(self, chat: Chat) -> ProbedTemplate | None:
        return self.for_tools if chat.tools else self.plain


@lru_cache(maxsize=64)
def _probe(source: str, special_tokens: tuple[tuple[str, str], ...]) -> ProbedTemplate:
    try:
        return probe(source, dict(special_tokens))
    except TemplateError as error:
        raise ConfigError(f"the chat template cannot be rendered: {error}") from None

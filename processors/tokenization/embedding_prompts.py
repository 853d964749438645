"""Which of an embedding model's named prompts a request asks for."""

from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.request import InputRequest

_DOCUMENT = ("document", "passage", "corpus")
# For the values of Cohere, Voyage and NVIDIA: the names that models give such a prompt.
_INPUT_TYPES = {
    **dict.fromkeys(("query", "search_query"), ("query", "search_query")),
    **dict.fromkeys(("document", "search_document", "passage"), (*_DOCUMENT, "search_document")),
}
_OTHER_INPUT_TYPES = ("classification", "clustering", "image")


def asked_prompt(request: InputRequest, model: ModelInfo) -> str | None:
    """Its text, or None for the model's default."""
    # As in sentence-transformers, every model has these two, though they may be empty.
    prompts = {"query": "", "document": ""} | dict(model.prompts)
    if (name := _text_field(request, "prompt_name")) is not None:
        if name not in prompts:
            raise _unknown("prompt_name", list(prompts))
        return prompts[name]
    kind = _text_field(request, "input_type")
    if kind is None or not any(prompts.values()):
        return None
    by_folded = {name.casefold(): text for name, text in prompts.items()} | prompts
    if text := next(filter(None, map(by_folded.get, (kind, *_INPUT_TYPES.get(kind, ())))), None):
        return text
    if kind in prompts or kind in _INPUT_TYPES:
        return ""
    if kind not in _OTHER_INPUT_TYPES:
        raise _unknown("input_type", [*prompts, *_INPUT_TYPES, *_OTHER_INPUT_TYPES])
    return None


def _text_field(request: InputRequest, name: str) -> str | None:
    return None if request.extra.get(name) is None else request.options(name, str)


def _unknown(param: str, names: list[str]) -> RequestError:
    known = ", ".join(f"`{name}`" for name in dict.fromkeys(names))
    return RequestError(f"For this model, `{param}` must be one of {known}.", param=param)

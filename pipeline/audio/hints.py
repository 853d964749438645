"""A language and a prompt, as people give them and as Whisper takes them."""

from collections.abc import Mapping

from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.model import ModelInfo

_ENGLISH = {"en": "english"}
_WHISPERS_CODES = {"jv": "jw", "nb": "no", "iw": "he", "fil": "tl"}
_PROMPT_CHARACTERS = 8192  # Its last tokens are among so many.


def language_names(model: ModelInfo) -> Mapping[str, str]:
    """By code."""
    return model.languages or _ENGLISH


def language_code(model: ModelInfo, given: str, param: str) -> str:
    """From a code such as `de` or `de-AT`, or from a name such as `German`."""
    wanted, names = given.strip().lower(), language_names(model)
    short = wanted.replace("_", "-").partition("-")[0]
    for code, name in names.items():
        if wanted == name or _WHISPERS_CODES.get(short, short) == code:
            return code
    message = f"Invalid `{param}`: the model has no `{given:.40}`, only {', '.join(sorted(names))}."
    raise RequestError(message, param=param, code="unsupported_language")


def prompt_ids(model: ModelInfo, text: str) -> tuple[int, ...]:
    """As much of its end as has room. Added tokens are not looked for, so it stays text."""
    if not (text := text.strip()[-_PROMPT_CHARACTERS:]):
        return ()
    words = model.tokenizer.pre_tokenizer.pre_tokenize_str(f" {text}")
    ids = [token.id for word, _ in words for token in model.tokenizer.model.tokenize(word)]
    return tuple(ids[-prompt_room(model) :])


def prompt_room(model: ModelInfo) -> int:
    return model.context_length // 2 - 1

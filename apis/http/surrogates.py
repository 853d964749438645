"""Half an emoji: a client that cuts UTF-16 text leaves a lone surrogate escape in its JSON."""

from typing import Any

import msgspec
import regex

from tokenlane.apis.http.long_decoding import decode_in_parts

_LONE_SURROGATE = regex.compile(
    r"(?:\\\\|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})(*SKIP)(*FAIL)"
    r"|\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
)


def replace_lone_surrogates(json_text: str) -> str:
    """With U+FFFD. The rest stays as it was written."""
    if "\\u" not in json_text:
        return json_text
    return _LONE_SURROGATE.sub("\ufffd", json_text, concurrent=True)


def decode_json(given: bytes | str) -> Any:
    """Only what fails to decode is searched for them."""
    data = given.encode() if isinstance(given, str) else given
    try:
        return decode_in_parts(data)
    except msgspec.DecodeError:
        text = data.decode()
    return decode_in_parts(replace_lone_surrogates(text).encode())

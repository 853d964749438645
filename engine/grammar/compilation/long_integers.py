"""xgrammar rounds an integer of over 64 bits, or cannot read it. So it is given short stand-ins."""

import json
import re
from collections.abc import Callable
from typing import Any

_STRING_OR_NUMBER = re.compile(r'"(?:\\.|[^"\\])*+"|(?P<long>\d{19,}+(?![.e]))|[\d.]+')


def with_long_integers(schema: Any, to_ebnf: Callable[[str], str]) -> str:
    """`to_ebnf` takes JSON text. A simplified schema has such integers only in an `enum`."""
    text, start = json.dumps(schema), 731_594_862_037
    while str(start) in text:
        start += 1
    found: dict[str, str] = {}

    def shortened(piece: re.Match[str]) -> str:
        return found.setdefault(piece[0], f"{start}{len(found):06}") if piece["long"] else piece[0]

    ebnf = to_ebnf(_STRING_OR_NUMBER.sub(shortened, text) if re.search(r"\d{19}", text) else text)
    digits = list(found)
    return re.sub(rf"{start}(\d{{6}})", lambda x: digits[int(x[1])], ebnf) if found else ebnf

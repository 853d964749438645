"""Whether a constrained text may begin with whitespace. Where that cannot be told, it may."""

import re
from typing import Any

import regex

from tokenlane.pipeline.request import OutputFormat
from tokenlane.processors.constraints.safe_regex import compile_pattern

_SPACES = [character for character in map(chr, range(0x3001)) if character.isspace()]
# EBNF with no macro or comment, and no literal or class that could give a space first.
_SPACELESS_EBNF = re.compile(
    r'(?:"(?:(?:\\"|[^\s\\"])(?:\\.|[^"\\])*+)?"|\[(?!\^)[!-Z^-~]*+\]'
    r"|[\w.-]++(?!\()|[\s:=|()*+?{},])*+"
)


def may_begin_with_space(wanted: OutputFormat) -> bool:
    """Of a format that has been read without a fault."""
    match wanted.kind:
        case "json":
            return False
        case "choice":
            return any(choice[:1].isspace() for choice in wanted.value)
        case "regex":
            return _pattern_may(wanted.value)
        case "grammar":
            return not _SPACELESS_EBNF.fullmatch(wanted.value)
        case "tag":
            return _tag_may(wanted.value)


def _pattern_may(pattern: str) -> bool:
    compiled = compile_pattern(pattern.replace(r"\z", r"\Z"), regex.ASCII)
    try:
        return any(
            compiled.fullmatch(x, partial=True, timeout=0.05, concurrent=True) for x in _SPACES
        )
    except TimeoutError:
        return True


def _tag_may(node: Any) -> bool:
    match node:
        case {"type": "triggered_tags", "triggers": list(triggers)}:  # Free text can spare it.
            return any(str(trigger)[:1].isspace() for trigger in triggers)
        case {"type": "sequence", "elements": [first, *_]}:
            return _tag_may(first)
        case {"type": "tag", "begin": str(text)} | {"type": "const_string", "value": str(text)}:
            return not text[:1].strip()
        case {"type": "json_schema"}:
            return bool(node.get("style", "json") != "json")
    return True

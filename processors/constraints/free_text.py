"""The grammar of a custom tool's input, which most formats hold inside a JSON string."""

import json
import re
from collections.abc import Callable

import regex

from tokenlane.pipeline.request import TextGrammar
from tokenlane.processors.constraints import patterns
from tokenlane.processors.constraints.budget import SchemaFault, check_time
from tokenlane.processors.constraints.safe_regex import compile_pattern
from tokenlane.processors.formats import grammar
from tokenlane.processors.formats.parameters import Schema

_STRING = r'"(?:\\.|[^"\\\n])*+"'
# The last branch takes an unclosed string or pattern whole, or each mark in it would be tried.
_LARK_PIECE = re.compile(
    rf"//.*|#.*|(?P<low>{_STRING})\s*\.\.\s*(?P<high>{_STRING})|(?P<string>{_STRING})"
    r"|/(?P<pattern>(?:\\.|[^/\\\n])+)/(?P<flags>[a-z]*)|(?P<unclosed>[\"/].*)"
)
_IMPORT = re.compile(
    r"^[ \t]*%import\s+common\s*(?:\.(\w+)(?:\s*->\s*(\w+))?|\(([\w\s,]+)\))", re.M
)
# Those of Lark's common terminals that can hold a character which JSON escapes.
_COMMON = {
    "LF": r"/\n/",
    "CR": r"/\r/",
    "NEWLINE": r"/(\r?\n)+/",
    "WS": r"/[ \t\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
    "ESCAPED_STRING": r'/"([^"\\\n]|\\.)*"/',
    "SH_COMMENT": r"/#[^\n]*/",
    "SQL_COMMENT": r"/--[^\n]*/",
    "CPP_COMMENT": r"/\/\/[^\n]*/",
    "C_COMMENT": r"/\/\*([^*]|\*+[^*\/])*\*+\//",
}


def text_input_schema(wanted: TextGrammar) -> Schema:
    """A simplified schema for `{"input": ...}`. Raises `SchemaFault`."""
    try:
        if wanted.syntax == "regex":
            compile_pattern(wanted.definition)
            bare = patterns.for_output(wanted.definition.removeprefix("^").removesuffix("$"))
            forms = [grammar.regex(pattern) for pattern in (patterns.escaped(bare), bare)]
        else:
            sources = (_escape_lark(wanted.definition), wanted.definition)
            forms = [{"type": "grammar", "syntax": "lark", "grammar": source} for source in sources]
    except (regex.error, ValueError) as error:
        raise SchemaFault(f"its grammar is broken: {error}") from None
    value = {"type": "string", grammar.TEXT_GRAMMARS: forms}
    return {"type": "object", "properties": {"input": value}, "required": ["input"]}


def _escape_lark(source: str) -> str:
    """The grammar of the JSON text of what `source` describes."""
    return _LARK_PIECE.sub(_escape_piece, _IMPORT.sub(_spell_out, source))


def _spell_out(imported: re.Match[str]) -> str:
    names = [imported[1]] if imported[1] else imported[3].replace(",", " ").split()
    return "\n".join(
        f"{imported[2] or name}: {_COMMON[name]}"
        if name in _COMMON
        else f"%import common.{name}" + (f" -> {imported[2]}" if imported[2] else "")
        for name in names
    )


def _escape_piece(piece: re.Match[str]) -> str:
    check_time()
    if piece["string"]:
        return _dump(_dump(_text_of(piece["string"]))[1:-1])
    if piece["low"]:
        pattern, flags = (
            f"[{re.escape(_text_of(piece['low']))}-{re.escape(_text_of(piece['high']))}]",
            "",
        )
    elif piece["pattern"]:
        pattern, flags = piece["pattern"], piece["flags"]
    else:
        return piece["unclosed"] or ""
    plain = patterns.for_output(pattern, dot_takes_newlines="s" in flags)
    return f"/{patterns.escaped(plain)}/{flags}"


def _text_of(literal: str) -> str:
    text: str = json.loads(re.sub(r"(?<!\\)\\x", r"\\u00", literal), strict=False)
    return text


_dump: Callable[[str], str] = json.encoder.encode_basestring

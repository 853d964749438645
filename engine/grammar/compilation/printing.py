"""EBNF as xgrammar prints it."""

import json
import re

import xgrammar

Ranges = tuple[tuple[str, str], ...]

_CLASS_KINDS = (1, 2)  # a class, and a class with a star
_MARK = 0xFDD0  # no character
_MARKED = re.compile(rf"^\[\\u{_MARK:x}", re.I)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.S)
_ESCAPES = dict(zip("0abefnrtv", "\0\a\b\x1b\f\n\r\t\v", strict=True))
_ATOM = re.compile(r'"(?:\\.|[^"\\])*"|\[((?:\\.|[^\]\\])*)\]')
_RULE = re.compile(r"^(\w+)(.*\n(?:[ )].*\n)*)", re.M)
_WORD = re.compile(r"\w+")


def printed(grammar: xgrammar.Grammar) -> str:
    """It reads back the same. xgrammar prints a class that begins with `^` like a negated one."""
    ebnf = str(grammar)
    if "[^" not in ebnf or not (marked := _with_marked_carets(grammar)):
        return ebnf
    return _ATOM.sub(lambda atom: _MARKED.sub(r"[\\u005e", atom[0]), str(marked))


def without_unused_rules(ebnf: str) -> str:
    """Most of those that xgrammar writes for a schema. A list of tools would repeat them."""
    unused, pending = dict(rules := _RULE.findall(ebnf)), ["root"]
    for name in pending:
        if body := unused.pop(name, None):
            pending += _WORD.findall(body)
    return "".join(name + body for name, body in rules if name not in unused)


def ranges_of(members: str) -> Ranges:
    return tuple(
        (_character(low), _character(high or low)) for low, high in _RANGE.findall(members)
    )


def text_of(literal: str) -> str:
    return "".join(map(_character, re.findall(_CHARACTER, literal[1:-1], re.S)))


def _with_marked_carets(grammar: xgrammar.Grammar) -> xgrammar.Grammar | None:
    """Only the stored form tells them apart. None if no class begins with a caret."""
    stored, found = json.loads(grammar.serialize_json()), False
    data = stored["grammar_expr_data"]
    for start in stored["grammar_expr_indptr"]:
        if data[start] in _CLASS_KINDS and data[start + 2 : start + 4] == [False, ord("^")]:
            data[start + 3], found = _MARK, True
    return xgrammar.Grammar.deserialize_json(json.dumps(stored)) if found else None


def _character(written: str) -> str:
    if len(written) > 2:
        return chr(int(written[2:], 16))
    return _ESCAPES.get(written[1], written[1]) if len(written) == 2 else written

"""Reads a grammar as xgrammar prints it: each rule is a flat choice, or one macro."""

import json
import re
from typing import NamedTuple

import xgrammar

from tokenlane.engine.grammar.compilation.lowering import Refused

_STRING = r'"(?:\\.|[^"\\])*"'
_RULE = re.compile(r"^([^\s\[]+)(?:\[(.*?)\])? ::= (TagDispatch\((?s:.*?)\n\)|.*)", re.M)
_PIECE = re.compile(
    rf"(?P<end>\(=)|(?P<bar>\|)|(?P<macro>[A-Za-z_]+)\(|(?P<text>{_STRING})"
    r"|\[(?P<negated>\^?)(?P<members>(?:\\.|[^\]\\])*)\](?P<star>\*?)"
    r"|(?P<name>[A-Za-z_][\w.-]*)(?:\{(?P<least>\d+), (?P<most>-?\d+)\})?"
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.S)
_CLASS_KINDS = (1, 2)  # a class, and a class with a star
_ESCAPES = dict(zip("0abefnrtv", "\0\a\b\x1b\f\n\r\t\v", strict=True))


class Characters(NamedTuple):
    ranges: tuple[tuple[str, str], ...]
    negated: bool = False


class Reference(NamedTuple):
    name: str


class Item(NamedTuple):
    atom: str | Characters | Reference
    least: int = 1
    most: int | None = 1


Choices = list[list[Item]]


class Pattern(NamedTuple):
    regex: str


class FreeText(NamedTuple):
    triggers: dict[str, str]  # the rule that must follow each
    excludes: list[str]
    loops: bool
    most_characters: int | None = None


ANY = Characters((("\0", "\U0010ffff"),))


def read_rules(grammar: xgrammar.Grammar) -> dict[str, Choices | Pattern | FreeText]:
    carets = _classes_that_begin_with_a_caret(grammar)
    return {
        name: _limited(_body(body, carets), limits)
        for name, limits, body in _RULE.findall(str(grammar))
    }


def _classes_that_begin_with_a_caret(grammar: xgrammar.Grammar) -> set[Characters]:
    """They are printed just like negated ones, so only the stored form tells them apart."""
    stored, found = json.loads(grammar.serialize_json()), set()
    data = stored["grammar_expr_data"]
    for start in stored["grammar_expr_indptr"]:
        kind, length = data[start : start + 2]
        if kind in _CLASS_KINDS and data[start + 2 : start + 4] == [False, ord("^")]:
            ends = list(map(chr, data[start + 3 : start + 2 + length]))
            found.add(Characters(tuple(zip(ends[::2], ends[1::2], strict=True))))
    return found


def _limited(body: Choices | Pattern | FreeText, limits: str) -> Choices | Pattern | FreeText:
    if not limits:
        return body
    if limits == "max_tokens=0":
        return [[]]
    if "max_tokens" in limits:
        raise Refused("llama.cpp's grammars cannot count tokens, as `thinking_token_budget` needs")
    free = FreeText({}, [], False) if body == [[Item(ANY, 0, None)]] else body
    if isinstance(free, FreeText) and (most := re.fullmatch(r"max_chars=(\d+)", limits)):
        return free._replace(most_characters=int(most[1]))
    raise Refused(f"llama.cpp's grammars have nothing like `{limits}`")


def _body(body: str, carets: set[Characters]) -> Choices | Pattern | FreeText:
    if pattern := re.match(rf"Regex\(({_STRING})", body):
        return Pattern(_text(pattern[1]))
    if body.startswith("TagDispatch("):
        triggers = re.findall(rf"^ +\(({_STRING}), (\S+)\),$", body, re.M)
        excludes = re.findall(_STRING, body.rpartition("\n  excludes=")[2])
        return FreeText(
            {_text(trigger): rule for trigger, rule in triggers},
            list(map(_text, excludes)),
            "\n  loop_after_dispatch=true" in body,
        )
    choices: Choices = [[]]
    for piece in _PIECE.finditer(body):
        if piece["end"]:  # A lookahead only helps xgrammar to go faster.
            break
        if piece["macro"]:
            raise Refused(f"llama.cpp's grammars have nothing like `{piece['macro']}`")
        if piece["bar"]:
            choices.append([])
        elif piece["text"] != '""':
            choices[-1].append(_item(piece, carets))
    return choices


def _item(piece: re.Match[str], carets: set[Characters]) -> Item:
    if piece["text"]:
        return Item(_text(piece["text"]))
    if piece["name"]:
        least, most = int(piece["least"] or 1), int(piece["most"] or 1)
        return Item(Reference(piece["name"]), least, None if most < 0 else most)
    characters = Characters(_ranges(piece["negated"] + piece["members"]))
    if piece["negated"] and characters not in carets:
        characters = Characters(_ranges(piece["members"]), negated=True)
    return Item(characters, 0, None) if piece["star"] else Item(characters)


def _ranges(members: str) -> tuple[tuple[str, str], ...]:
    return tuple(
        (_character(low), _character(high or low)) for low, high in _RANGE.findall(members)
    )


def _text(literal: str) -> str:
    return "".join(map(_character, re.findall(_CHARACTER, literal[1:-1], re.S)))


def _character(written: str) -> str:
    if len(written) > 2:
        return chr(int(written[2:], 16))
    return _ESCAPES.get(written[1], written[1]) if len(written) == 2 else written

"""Reads a grammar as xgrammar prints it: each rule is a flat choice, or one macro."""

import re
from typing import NamedTuple

import xgrammar

from tokenlane.engine.grammar.compilation.lowering import Refused
from tokenlane.engine.grammar.compilation.printing import printed, ranges_of, text_of

_STRING = r'"(?:\\.|[^"\\])*"'
_RULE = re.compile(r"^([^\s\[]+)(?:\[(.*?)\])? ::= (TagDispatch\((?s:.*?)\n\)|.*)", re.M)
_PIECE = re.compile(
    rf"(?P<end>\(=)|(?P<bar>\|)|(?P<macro>[A-Za-z_]+)\(|(?P<text>{_STRING})"
    r"|\[(?P<negated>\^?)(?P<members>(?:\\.|[^\]\\])*)\](?P<star>\*?)"
    r"|(?P<name>[A-Za-z_][\w.-]*)(?:\{(?P<least>\d+), (?P<most>-?\d+)\})?"
)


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
    return {
        name: _limited(_body(body), limits)
        for name, limits, body in _RULE.findall(printed(grammar))
    }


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


def _body(body: str) -> Choices | Pattern | FreeText:
    if pattern := re.match(rf"Regex\(({_STRING})", body):
        return Pattern(text_of(pattern[1]))
    if body.startswith("TagDispatch("):
        triggers = re.findall(rf"^ +\(({_STRING}), (\S+)\),$", body, re.M)
        excludes = re.findall(_STRING, body.rpartition("\n  excludes=")[2])
        return FreeText(
            {text_of(trigger): rule for trigger, rule in triggers},
            list(map(text_of, excludes)),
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
            choices[-1].append(_item(piece))
    return choices


def _item(piece: re.Match[str]) -> Item:
    if piece["text"]:
        return Item(text_of(piece["text"]))
    if piece["name"]:
        least, most = int(piece["least"] or 1), int(piece["most"] or 1)
        return Item(Reference(piece["name"]), least, None if most < 0 else most)
    characters = Characters(ranges_of(piece["members"]), negated=bool(piece["negated"]))
    return Item(characters, 0, None) if piece["star"] else Item(characters)

"""Rewrites regular expressions so that xgrammar reads them as their authors meant."""

import re
from collections.abc import Iterable, Iterator

import regex

_PIECE = re.compile(
    r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|\(\?P?<\w+>|\(\?:|\{[\d,]+\}|.", re.DOTALL
)
_BEYOND_GRAMMARS = re.compile(r"(?<!\\)(\\\\)*(\\[pPk1-9]|\(\?[a-zA-OQ-Z(>#])")
_ONE_CLASS = re.compile(r"\^(\[(?:\\.|[^\]\\])+\]|\\[dw])([*+])\$")
_STRUCTURE = re.compile(r"[()|*+?]|\{[\d,]+\}|\w")
_ESCAPES = {'"': r'\\"', "\\": r"\\\\", "\n": r"\\n", "\t": r"\\t", "\r": r"\\r"}
_NOT_RAW_IN_JSON = '"\\' + "".join(map(chr, range(32)))
_ASCII = "".join(map(chr, range(128)))
_WIDE = r"(?:[^\x00-\x7f]|\\u(?!00[0-7])[0-9a-fA-F]{4}|\\x[89a-fA-F][0-9a-fA-F])"
_WIDE_ITEM = re.compile(f"{_WIDE}(?:-{_WIDE})?")
# Longer counted repetitions take seconds to compile, or milliseconds for each mask.
_MOST_REPEATS = 64


def for_output(pattern: str, *, dot_takes_newlines: bool = False) -> str:
    """xgrammar's dot matches a newline too."""
    dot = r"[\s\S]" if dot_takes_newlines else r"[^\n]"
    pieces = (dot if piece == "." else piece for piece in _PIECE.findall(pattern))
    return _spell_out_optional_groups("".join(pieces))


def anchor(pattern: str, least: int = 0, most: int | None = None) -> tuple[str | None, bool]:
    """A JSON Schema pattern as one that matches the whole string, and whether that is exact.

    None if a grammar cannot come near it.
    """
    if _BEYOND_GRAMMARS.search(pattern):
        return None, False
    exact = not least and most is None
    if not exact and (simple := _ONE_CLASS.fullmatch(pattern)):
        least = max(least, simple[2] == "+")
        if least <= (_MOST_REPEATS if most is None else most) <= _MOST_REPEATS:
            pattern, exact = f"^{simple[1]}{{{least},{'' if most is None else most}}}$", True
    pieces = _PIECE.findall(pattern)
    kept = list(map(_without_long_count, _without_assertions(pieces)))
    branches = []
    for branch in _branches(kept):
        # A pattern may match anywhere in the string, unless it says otherwise.
        start = "" if next((p for p in branch if p[0] != "("), "") in ("^", r"\A") else ".*"
        end = "" if next((p for p in branch[::-1] if p != ")"), "") in ("$", r"\Z") else ".*"
        body = ("(" if p[0] == "(" else p for p in branch)
        branches.append(start + "".join(p for p in body if p not in ("^", "$", r"\A", r"\Z")) + end)
    inner_anchors = any(p in ("^", "$") for b in _branches(kept) for p in b[1:-1])
    return _spell_out_optional_groups(
        "|".join(branches)
    ), exact and kept == pieces and not inner_anchors


def escaped(anchored: str) -> str:
    """The pattern over a string's JSON text: quotes and the like only as their escapes."""
    return _barring(_NOT_RAW_IN_JSON, anchored, _ESCAPES)


def in_json(anchored: str) -> str:
    """The same, as a schema's `pattern`."""
    return f"^({escaped(anchored)})$"


def before_tag(anchored: str) -> str:
    """The pattern over a bare string, which must not run on over the tag that ends it."""
    return _barring("<", anchored, {"<": "<"}, only_literally=True)


def _barring(
    barred: str, pattern: str, spellings: dict[str, str], *, only_literally: bool = False
) -> str:
    def rewrite(piece: str) -> str:
        if _STRUCTURE.fullmatch(piece) or piece[0] == "(":
            return piece
        members = regex.findall(piece, _ASCII)
        if not set(barred).intersection(members):
            return piece
        raw = [character for character in members if character not in barred]
        if piece == "." or regex.match(piece, "\U000f0000"):  # It takes all that it does not name.
            others = "".join(c for c in _ASCII if c not in raw)
            choices = [f"[^{_as_class(others)}{_beyond_ascii(piece)}]"]
        else:
            choices = [f"[{inner}]" for inner in [_as_class(raw) + _beyond_ascii(piece)] if inner]
        if not (only_literally and choices):
            choices += [spelling for c, spelling in spellings.items() if c in members]
        return f"({'|'.join(choices)})" if len(choices) != 1 or choices[0][0] != "[" else choices[0]

    return "".join(map(rewrite, _PIECE.findall(pattern)))


def _as_class(characters: Iterable[str]) -> str:
    return "".join(f"\\x{ord(character):02x}" for character in characters)


def _beyond_ascii(piece: str) -> str:
    """The items of a character class that lie outside ASCII."""
    return "".join(_WIDE_ITEM.findall(piece)) if piece[0] == "[" else ""


def _without_long_count(piece: str) -> str:
    counted = re.fullmatch(r"\{(\d*),(\d+)\}", piece)
    return f"{{{counted[1] or 0},}}" if counted and int(counted[2]) > _MOST_REPEATS else piece


def _spell_out_optional_groups(pattern: str) -> str:
    """xgrammar lets `a(-b+)?` match `ab`. It gets `a(-b+|)` right."""
    pieces: list[str] = []
    starts: list[int] = []
    closed = 0  # where the group that ended last began
    for piece in _PIECE.findall(pattern):
        if piece == "?" and pieces and pieces[-1][0] in "*+?{":  # Laziness changes no match.
            continue
        if pieces[-1:] == [")"] and (piece == "?" or re.fullmatch(r"\{0?,[1-9]\d*\}", piece)):
            pieces.insert(closed, "(")
            pieces += ["|" if piece == "?" else f"{{1,{piece.partition(',')[2]}|", ")"]
            continue
        if piece[0] == "(":
            starts.append(len(pieces))
        elif piece == ")" and starts:
            closed = starts.pop()
        pieces.append(piece)
    return "".join(pieces)


def _without_assertions(pieces: list[str]) -> Iterator[str]:
    skipping = 0
    for piece in pieces:
        if skipping:
            skipping += (piece[0] == "(") - (piece == ")")
        elif piece[0] == "(" and piece[-1] in "=!":
            skipping = 1
        elif piece not in (r"\b", r"\B"):
            yield piece


def _branches(pieces: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in pieces:
        depth += (piece[0] == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return branches

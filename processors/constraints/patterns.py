"""Rewrites regular expressions so that xgrammar reads them as their authors meant."""

import re
from collections.abc import Iterable, Iterator

from tokenlane.processors.constraints.safe_regex import compile_pattern

_PIECE = re.compile(
    r"\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]"
    r"|\(\?<?[=!]|\(\?P?<\w+>|\(\?:|\{(?:\d+,?\d*|,\d+)\}|.",
    re.DOTALL,
)
_BEYOND_GRAMMARS = re.compile(r"(?<!\\)(\\\\)*(\\[pPkNU1-9]|\(\?[a-zA-OQ-Z(>#]|\[:\w+:\])")
_ONE_CLASS = re.compile(r"\^(\[(?:\\.|[^\]\\])+\]|\\[dw])([*+])\$")
_STRUCTURE = re.compile(r"[()|*+?^$]|\{[\d,]+\}|\w|\(\?.*")
_STARTS, _ENDS = ("^", r"\A"), ("$", r"\Z", r"\z")
_ANYTHING = r"[\s\S]"
_ESCAPES = {'"': r'\\"', "\\": r"\\\\", "\n": r"\\n", "\t": r"\\t", "\r": r"\\r"}
_NOT_RAW_IN_JSON = '"\\' + "".join(map(chr, range(32)))
_ASCII = "".join(map(chr, range(128)))
_WIDE = r"(?:[^\x00-\x7f]|\\u(?!00[0-7])[0-9a-fA-F]{4}|\\x[89a-fA-F][0-9a-fA-F])"
_WIDE_ITEM = re.compile(f"{_WIDE}(?:-{_WIDE})?")
# A `<` with enough after it to show that it begins none of the tags that end a bare string.
_OTHER_TAG = "<[^/|]|</[^pa｜]|</p[^a]|</a[^r]"
# Longer counted repetitions take seconds to compile, or milliseconds for each mask.
_MOST_REPEATS = 64


def for_output(pattern: str, *, dot_takes_newlines: bool = False) -> str:
    """A pattern that must match a whole text. xgrammar's own dot matches a newline too."""
    compile_pattern(pattern.replace(r"\z", r"\Z"))  # What it refuses could take long to take apart.
    dot = _ANYTHING if dot_takes_newlines or pattern.startswith("(?s)") else r"[^\n]"
    pieces = (dot if piece == "." else piece for piece in _pieces(pattern.removeprefix("(?s)")))
    return _spell_out_optional_groups(p for p in pieces if p not in (*_STARTS, *_ENDS))


def anchor(pattern: str, least: int = 0, most: int | None = None) -> tuple[str | None, bool]:
    """A JSON Schema pattern as one that matches the whole string, and whether that is exact.

    None if a grammar cannot come near it.
    """
    if _BEYOND_GRAMMARS.search(pattern):
        return None, False
    exact = not least and most is None
    if not exact and (simple := _ONE_CLASS.fullmatch(pattern)):
        least = max(least, int(simple[2] == "+"))
        if least <= (_MOST_REPEATS if most is None else most) <= _MOST_REPEATS:
            pattern, exact = f"^{simple[1]}{{{least},{'' if most is None else most}}}$", True
    pieces = list(_pieces(pattern))
    kept = list(map(_without_long_count, _without_assertions(pieces)))
    whole: list[str] = []
    for branch in _branches(kept):
        # A pattern may match anywhere in the string, unless it says otherwise.
        starts = next((p for p in branch if p != "("), "") in _STARTS
        ends = next((p for p in reversed(branch) if p != ")"), "") in _ENDS
        exact = exact and not any(piece in (*_STARTS, *_ENDS) for piece in branch[1:-1])
        body = [piece for piece in branch if piece not in (*_STARTS, *_ENDS)]
        whole += [
            "|",
            *([] if starts else [_ANYTHING, "*"]),
            *body,
            *([] if ends else [_ANYTHING, "*"]),
        ]
    return _spell_out_optional_groups(whole[1:]), exact and kept == pieces


def escaped(anchored: str) -> str:
    """The pattern over a string's JSON text: quotes and the like only as their escapes."""
    rewritten = []
    for piece in _PIECE.findall(anchored):
        members = _members(piece)
        spelled = [spelling for character, spelling in _ESCAPES.items() if character in members]
        rewritten.append(_either(*_without(_NOT_RAW_IN_JSON, piece), *spelled))
    return "".join(rewritten)


def in_json(anchored: str) -> str:
    """The same, as a schema's `pattern`."""
    return f"^({escaped(anchored)})$"


def before_tag(anchored: str) -> str:
    """The pattern over a bare string, which must not run on over the tag that ends it."""
    return "".join(
        _either(*_without("<", piece), _OTHER_TAG)
        if {"<", "/", "a"} <= set(_members(piece))
        else piece
        for piece in _PIECE.findall(anchored)
    )


def _pieces(pattern: str) -> Iterator[str]:
    """In the spellings that xgrammar knows."""
    for piece in _PIECE.findall(pattern):
        if piece[0] == "(" and piece[-1] not in "=!":
            yield "("
        elif piece in ("{", "}"):
            yield "\\" + piece
        elif piece[0] == "[":  # A hyphen beside a class escape stands for itself.
            yield re.sub(r"(?<=\\[wdsWDS])-|(?<![\\[^])-(?=\\[wdsWDS])", r"\\-", piece)
        else:
            yield piece.replace("{,", "{0,")


def _members(piece: str) -> list[str]:
    """The ASCII characters that it matches, if it stands for one character."""
    return [] if _STRUCTURE.fullmatch(piece) else compile_pattern(piece).findall(_ASCII)


def _without(barred: str, piece: str) -> list[str]:
    """The piece with those characters taken out. Empty if nothing is left."""
    members = _members(piece)
    if not set(barred).intersection(members):
        return [piece]
    kept = [character for character in members if character not in barred]
    wide = "".join(_WIDE_ITEM.findall(piece)) if piece[0] == "[" else ""
    if compile_pattern(piece).match("\U000f0000"):  # It takes all that it does not name.
        return [f"[^{_as_class(c for c in _ASCII if c not in kept)}{wide}]"]
    return [f"[{_as_class(kept)}{wide}]"] if kept or wide else []


def _as_class(characters: Iterable[str]) -> str:
    return "".join(f"\\x{ord(character):02x}" for character in characters)


def _either(*choices: str) -> str:
    is_one_piece = len(choices) == 1 and _PIECE.findall(choices[0]) == [choices[0]]
    return choices[0] if is_one_piece else f"({'|'.join(choices)})"


def _without_long_count(piece: str) -> str:
    counted = re.fullmatch(r"\{(\d+),(\d+)\}", piece)
    return f"{{{counted[1]},}}" if counted and int(counted[2]) > _MOST_REPEATS else piece


def _spell_out_optional_groups(given: Iterable[str]) -> str:
    """xgrammar lets `a(-b+)?` match `ab`. It gets `a(-b+|)` right."""
    pieces: list[str] = []
    starts: list[int] = []
    closed, previous = 0, ""  # where the group that ended last began; the piece before this one
    for piece in given:
        if piece == "?" and previous[:1] in tuple("*+?{"):  # Laziness changes no match.
            continue
        if previous == ")" and (piece == "?" or re.fullmatch(r"\{0,[1-9]\d*\}", piece)):
            pieces.insert(closed, "(")
            pieces.append("|)" if piece == "?" else f"{{1,{piece.partition(',')[2]}|)")
        else:
            if piece[0] == "(":
                starts.append(len(pieces))
            elif piece == ")" and starts:
                closed = starts.pop()
            pieces.append(piece)
        previous = piece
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
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return branches

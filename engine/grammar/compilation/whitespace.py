"""Narrows a JSON grammar's whitespace to what printers write. A model pads any other gap."""

import re

_INDENT = r"\\n( {0,32}|\\t{0,8})"
# No `?` after a group: in an automaton, xgrammar lets `(ab*)?` match `b`.
_RULES = f"""\
gap_in_brackets ::= Regex("(|{_INDENT})")
gap_after_comma ::= Regex("(| |{_INDENT})")
gap_after_colon ::= ("" | " ")
"""
# As xgrammar prints rules. Literals and classes come first, so that nothing inside them counts.
_GAP = r"whitespace(?:_\d+)?\{0, \d+\}"
_PART = re.compile(
    rf'(?P<empty>"[\[{{]" {_GAP} "[\]}}]")|(?P<after>"[,:]" {_GAP})'
    rf'|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\b(?P<before>{_GAP} (?="[,:]"))|\b(?P<other>{_GAP})'
)
_UNUSED = re.compile(r"^whitespace(?:_\d+)? ::= .*\n", re.M)


def as_printed(ebnf: str) -> str:
    """Compact, spaced or indented: no gap before a comma or a colon, and none in `[]` or `{}`."""

    def narrowed(part: re.Match[str]) -> str:
        found = part[0]
        match part.lastgroup:
            case "empty":
                return f"{found[:3]} {found[-3:]}"
            case "after":
                return f"{found[:3]} gap_after_{'comma' if found[1] == ',' else 'colon'}"
            case "before":
                return ""
            case "other":
                return "gap_in_brackets"
        return found

    return _UNUSED.sub("", _PART.sub(narrowed, ebnf)) + _RULES

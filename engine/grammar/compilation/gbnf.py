"""A structural tag as GBNF, the notation of llama.cpp.

Some of its releases go on with no grammar at all if they cannot use one, so whatever they would
reject must be mended or refused here.
"""

import re
from functools import cache
from graphlib import CycleError, TopologicalSorter

import xgrammar

from tokenlane.engine.grammar.compilation.ebnf import (
    ANY,
    Characters,
    Choices,
    FreeText,
    Item,
    Pattern,
    Reference,
    read_rules,
)
from tokenlane.engine.grammar.compilation.free_text import free_text_rules
from tokenlane.engine.grammar.compilation.lowering import Refused

Rules = dict[str, Choices]

_MOST_REPEATS = 1999  # It rejects a higher minimum, and takes a higher maximum for none.
_MOST_BLOCKS = 16
_REGEX_PIECE = re.compile(r"\\x(?P<digits>[0-9a-fA-F]{2})|\\.|\[(?=\\(?:\^|(?:x|u00)5[eE]))")
_RECURSIVE = "llama.cpp cannot follow indirect left recursion, or a repeat of what may be empty"


def to_gbnf(structural_tag: str) -> str:
    rules = _reachable(_plain_rules(xgrammar.Grammar.from_structural_tag(structural_tag)))
    for name in list(rules):
        rules |= _without_left_recursion(name, rules[name])
    _check_advances(rules)
    for name in list(rules):
        rules |= _left_factored(name, rules[name])
    names = {name: f"r{number}" for number, name in enumerate(rules)} | {"root": "root"}

    def written(choice: list[Item]) -> str:
        return " ".join(_repeated(_atom(item.atom, names), item) for item in choice) or '""'

    return "".join(
        f"{names[name]} ::= {' | '.join(map(written, choices))}\n"
        for name, choices in rules.items()
    )


def _plain_rules(grammar: xgrammar.Grammar) -> Rules:
    rules: Rules = {}
    for name, body in read_rules(grammar).items():
        if isinstance(body, FreeText):
            rules |= free_text_rules(name, body)
        elif isinstance(body, Pattern):
            rules |= _pattern_rules(name, body.regex)
        else:
            rules[name] = body
    return rules


@cache  # Each tool brings the same few patterns, and the process ends with its job.
def _regex_rules(regex: str) -> Rules:
    return _plain_rules(xgrammar.Grammar.from_regex(regex))


def _pattern_rules(name: str, regex: str) -> Rules:
    ignores_case = regex.startswith("(?i)")
    safe = _REGEX_PIECE.sub(_as_xgrammar_needs, regex.removeprefix("(?i)"))
    try:
        rules = _regex_rules(safe)
    except RuntimeError:
        raise Refused(f"llama.cpp's grammars cannot hold the pattern `{regex[:80]}`") from None

    def adopted(item: Item) -> list[Item]:
        if isinstance(item.atom, Reference):
            return [item._replace(atom=Reference(f"{name}/{item.atom.name}"))]
        if not ignores_case:
            return [item]
        if isinstance(item.atom, str):
            return [Item(_either_case(Characters(((x, x),)))) for x in item.atom]
        return [item._replace(atom=_either_case(item.atom))]

    return {name: [[Item(Reference(f"{name}/root"))]]} | {
        f"{name}/{inner}": [[x for item in choice for x in adopted(item)] for choice in choices]
        for inner, choices in rules.items()
    }


def _as_xgrammar_needs(piece: re.Match[str]) -> str:
    """In making rules, it reads on past two hex digits, and takes a class's first `\\^` for `^`."""
    if piece["digits"]:
        return rf"\u00{piece['digits']}"
    return r"[\uffff" if piece[0] == "[" else piece[0]  # a member that is no character


def _either_case(characters: Characters) -> Characters:
    """Of ASCII letters, as in xgrammar."""
    others = [
        (max(low, first).swapcase(), min(high, last).swapcase())
        for low, high in characters.ranges
        for first, last in (("a", "z"), ("A", "Z"))
        if low <= last and high >= first
    ]
    return characters._replace(ranges=(*characters.ranges, *others))


def _reachable(rules: Rules) -> Rules:
    found, pending = {}, ["root"]
    while pending:
        if (name := pending.pop()) not in found:
            found[name] = rules[name]
            atoms = (item.atom for choice in rules[name] for item in choice)
            pending += (atom.name for atom in atoms if isinstance(atom, Reference))
    return found


def _without_left_recursion(name: str, choices: Choices) -> Rules:
    """`a ::= a x | y`, the usual list in Lark, is `y x*`."""
    itself = [Item(Reference(name))]
    tails = [choice[1:] for choice in choices if choice[:1] == itself]
    heads = [choice for choice in choices if choice[:1] != itself]
    if not (tails and heads):
        return {}
    more = Item(Reference(f"{name}/tail"), 0, None)
    return {name: [[*head, more] for head in heads], f"{name}/tail": tails}


def _left_factored(name: str, choices: Choices) -> Rules:
    """`x y | x z` is `x (y | z)`. llama.cpp follows each choice apart, so nested ones multiply."""
    by_first: dict[Item | None, Choices] = {}
    for choice in choices:
        by_first.setdefault(next(iter(choice), None), []).append(choice)
    rules: Rules = {name: []}
    for first, alike in by_first.items():
        if first and len(alike) > 1 and isinstance(first.atom, Reference):
            rest = f"{name}/rest{len(rules)}"
            rules |= _left_factored(rest, [choice[1:] for choice in alike])
            alike = [[first, Item(Reference(rest))]]
        rules[name] += alike
    return rules


def _check_advances(rules: Rules) -> None:
    """No rule may reach itself without reading a character."""
    empty: set[str] = set()

    def may_be_empty(item: Item) -> bool:
        return item.least == 0 or (isinstance(item.atom, Reference) and item.atom.name in empty)

    known = -1
    while known < len(empty):
        known = len(empty)
        for name in reversed(rules):
            if any(all(map(may_be_empty, choice)) for choice in rules[name]):
                empty.add(name)
    firsts: TopologicalSorter[str] = TopologicalSorter()
    for name, choices in rules.items():
        for choice in choices:
            is_first = True
            for item in choice:
                if isinstance(item.atom, Reference):
                    if item.atom.name in empty and _most(item) is None:
                        raise Refused(_RECURSIVE)
                    if is_first:
                        firsts.add(name, item.atom.name)
                is_first = is_first and may_be_empty(item)
    try:
        firsts.prepare()
    except CycleError:
        raise Refused(_RECURSIVE) from None


def _most(item: Item) -> int | None:
    """A limit that is too high to write is left to the check of the finished value."""
    return None if item.most is None or item.most - item.least > _MOST_REPEATS else item.most


def _repeated(atom: str, item: Item) -> str:
    if item.least == item.most == 1:
        return atom
    blocks, least = divmod(item.least, _MOST_REPEATS)
    if blocks > _MOST_BLOCKS:
        raise Refused(f"llama.cpp cannot repeat something {item.least} times")
    counts = [f"{{{_MOST_REPEATS}}}"] * blocks + [f"{{{least}}}" if least > 1 else ""] * bool(least)
    if (most := _most(item)) != item.least:
        counts.append("*" if most is None else f"{{0,{most - item.least}}}")
    return " ".join(atom + count for count in counts) or '""'


def _atom(atom: str | Characters | Reference, names: dict[str, str]) -> str:
    if isinstance(atom, Reference):
        return names[atom.name]
    if isinstance(atom, str):
        return f'"{"".join(map(_escaped, atom))}"'
    ranges, negated = atom if atom.ranges else (ANY.ranges, not atom.negated)
    members = (_escaped(low) + f"-{_escaped(high)}" * (high != low) for low, high in ranges)
    return f"[{'^' * negated}{''.join(members)}]"


@cache
def _escaped(character: str) -> str:
    code = ord(character)
    if 0x20 <= code < 0x7F and character not in '"\\[]^-':
        return character
    return f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"

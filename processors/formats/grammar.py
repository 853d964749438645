"""Builds grammars in xgrammar's structural tag notation, which remote engines take too."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any

Grammar = dict[str, Any]

# In a string's simplified schema: its grammar as JSON text, and as bare text.
TEXT_GRAMMARS = "x-text-grammars"
# In JSON, the engine narrows this further, to what a printer would write.
_MOST_WHITESPACE = 16
_DEEPEST_TRIE = 12


def text(value: str) -> Grammar:
    return {"type": "const_string", "value": value}


def regex(pattern: str) -> Grammar:
    return {"type": "regex", "pattern": pattern}


def any_text(excludes: Iterable[str] = (), **limits: int | None) -> Grammar:
    given = {name: limit for name, limit in limits.items() if limit is not None}
    return {"type": "any_text", "excludes": sorted(set(excludes)), **given}


def json_value(schema: Any, style: str = "json") -> Grammar:
    quote = '"' if style == "json" else '<|"|>'
    if TEXT_GRAMMARS in schema:
        return sequence(quote, schema[TEXT_GRAMMARS][style != "json"], quote)
    if TEXT_GRAMMARS in (value := schema.get("properties", {}).get("input", {})):
        return sequence(
            '{"input": ' if style == "json" else "{input:", json_value(value, style), "}"
        )
    whitespace = {"max_whitespace_cnt": _MOST_WHITESPACE}
    return {"type": "json_schema", "json_schema": schema, "style": style, **whitespace}


def sequence(*parts: Grammar | str | None) -> Grammar:
    elements = [text(part) if isinstance(part, str) else part for part in parts if part]
    if len(elements) < 2:
        return elements[0] if elements else text("")
    return {"type": "sequence", "elements": elements}


def one_of(*choices: Grammar | None) -> Grammar:
    elements = [choice for choice in choices if choice]
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": elements}


def branches(choices: Sequence[tuple[str, Grammar]], depth: int = 0) -> Grammar:
    """One of the texts, and then its grammar. They share their beginnings, as in a trie.

    A mask takes time by the square of the alternatives that are open at once.
    """
    if len(choices) == 1 or depth == _DEEPEST_TRIE:
        return one_of(*(sequence(head, rest) for head, rest in choices))
    start = _shared_start([head for head, _ in choices])
    rests = sorted(((head[len(start) :], rest) for head, rest in choices), key=lambda x: x[0])
    groups = groupby(rests, lambda choice: choice[0][:1])
    return sequence(start, one_of(*(branches(list(group), depth + 1) for _, group in groups)))


def one_of_texts(texts: Iterable[str]) -> Grammar:
    """Like `branches`, but as a single rule, which compiles ten times as fast."""

    def trie(words: list[str]) -> str:
        start = _shared_start(words)
        literal = json.dumps(start, ensure_ascii=False)
        if len(words) == 1:
            return literal
        groups = groupby((word[len(start) :] for word in words), lambda word: word[:1])
        return f"{literal} ({' | '.join([trie(list(group)) for _, group in groups])})"

    return {"type": "grammar", "grammar": f"root ::= {trie(sorted(set(texts)))}"}


def _shared_start(words: list[str]) -> str:
    pairs = zip(min(words), max(words), strict=False)
    return "".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def optional(part: Grammar) -> Grammar:
    return {"type": "optional", "content": part}


def repeated(part: Grammar) -> Grammar:
    return {"type": "star", "content": part}


def dispatch(rules: dict[str, Grammar], excludes: Iterable[str] = (), *, loop: bool) -> Grammar:
    """Free text, in which each trigger must be followed by its grammar."""
    if not rules:
        return any_text(excludes)
    return {"type": "dispatch", "rules": list(rules.items()), "loop": loop, "excludes": [*excludes]}


LAYOUT = regex(r"[\n ]{0,3}")


@dataclass(frozen=True, kw_only=True)
class Answer:
    """What may follow the model's reasoning."""

    content: Grammar | None  # None: any text
    calls: Grammar | None  # a run of calls, from its first marker on
    triggers: dict[str, Grammar]  # the same after each text that opens it; markers only
    bare_triggers: dict[str, Grammar]  # for calls with no marker
    must_call: bool
    parallel: bool
    spaced: bool = False  # whether `content` may begin with whitespace

    def grammar(self, excludes: Iterable[str] = ()) -> Grammar:
        calls = self.calls and sequence(LAYOUT, self.calls)
        if self.must_call or self.content:
            return one_of(calls, None if self.must_call else self.content)
        return dispatch(self.triggers | self.bare_triggers, excludes, loop=self.parallel)

"""Guesses at how one call is written. Reading back decides between them."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tokenlane.processors.formats.arguments import Arguments, JsonArguments, KeywordArguments
from tokenlane.processors.formats.bodies import ARGUMENTS, Body, JsonBody, NamedBody
from tokenlane.processors.formats.bodies import NAME as NAME_SLOT
from tokenlane.processors.formats.derivation.atoms import (
    atoms,
    shared_end,
    shared_start,
    split_between,
)
from tokenlane.processors.formats.derivation.turns import NAME, VALUE
from tokenlane.processors.formats.gemma import GemmaArguments
from tokenlane.processors.formats.nested import NestedArguments
from tokenlane.processors.formats.tagged import KEY, TaggedArguments

# The text of one call with these arguments, with slots for its id and number.
Render = Callable[[dict[str, Any]], str]

_TWO = {"probe_a": VALUE, "probe_b": VALUE}
_NUMBER = 7654
_OBJECT = r"""\{\s*\\?["']probe_a\\?["']\s*:\s*\\?["']Probe-value\\?["']\s*\}"""
_KEYWORDS = re.compile(r"""\(\s*probe_a\s*=\s*["']?Probe-value["']?\s*\)""")
_DELIMITED = re.compile(r"\{probe_a:(.+?)Probe-value\1\}")


def guess_bodies(render: Render) -> Iterator[tuple[Body, str]]:
    """Each with the part of the rendering that it stands for."""
    text = render({"probe_a": VALUE})
    if NAME not in text or VALUE not in text:
        return
    yield from _json_bodies(text)
    named = text[text.index(NAME) :]
    for body, written in _named_bodies(render, named):
        if closing := re.match(rf".*?{NAME}[^\w\s]?", named.removeprefix(written), re.DOTALL):
            body = replace(body, after_arguments=closing[0].replace(NAME, NAME_SLOT))
            written += closing[0]
        yield body, written


def _named_bodies(render: Render, named: str) -> Iterator[tuple[NamedBody, str]]:
    notations: list[tuple[re.Match[str] | None, Arguments]] = [
        (re.search(_OBJECT, named), JsonArguments()),
        (_KEYWORDS.search(named), KeywordArguments("," if ",probe_b" in render(_TWO) else ", ")),
    ]
    if delimited := _DELIMITED.search(named):
        notations.append((delimited, GemmaArguments(delimited[1])))
    for found, arguments in notations:
        if found:
            yield _named(named[len(NAME) : found.start()], arguments), named[: found.end()]
    with suppress(ValueError):  # A key or a value is not where tags would have it.
        yield from _tagged_bodies(render, named)


def _named(after_name: str, arguments: Arguments) -> NamedBody:
    return NamedBody(after_name.replace(NAME, NAME_SLOT), arguments)


def _json_bodies(text: str) -> Iterator[tuple[Body, str]]:
    """An object that has the name and the arguments as two of its values."""
    for opener in re.finditer(r'\{\s*"', text):
        try:
            found, end = json.JSONDecoder().raw_decode(
                text.replace("{index}", "1234567"), opener.start()
            )
        except ValueError:
            continue
        names = [key for key, value in found.items() if value == NAME]
        held = [
            key
            for key, value in found.items()
            if re.fullmatch(_OBJECT, value if isinstance(value, str) else json.dumps(value))
        ]
        if not (names and held) or NAME in text[: opener.start()]:
            continue
        written, body = text[opener.start() : end], JsonBody(held[0], name_key=names[0])
        spelling = re.sub(f'"?{_OBJECT}"?', ARGUMENTS, written.replace(NAME, NAME_SLOT, 1))
        usual = f'{{"{names[0]}": "{NAME_SLOT}", "{held[0]}": {ARGUMENTS}}}'
        # A grammar needs the name first.
        if spelling != usual and 0 <= spelling.find(NAME_SLOT) < spelling.find(ARGUMENTS):
            body = replace(body, spelling=spelling)
        yield body, written


def _tagged_bodies(render: Render, named: str) -> Iterator[tuple[NamedBody, str]]:
    def after_name(arguments: dict[str, Any]) -> str:
        return render(arguments).partition(NAME)[2]

    head, rest = after_name(_TWO).split("probe_a", 1)
    before_value, between, tail = rest.split(VALUE)
    between = between.removesuffix("probe_b" + before_value).replace("probe_a", KEY)
    tail = tail.replace("probe_b", KEY)
    after_value, separator, before_key = split_between(between, head, tail)
    written = named[: named.index(VALUE)] + VALUE + after_value.replace(KEY, "probe_a")
    head, tail = head.removesuffix(before_key), tail.removeprefix(after_value)

    # What a call without arguments lacks belongs to them.
    empty, opener, closer = after_name({}), "", ""
    if "".join(empty.split()) != "".join((head + tail).split()):
        kept = "".join(shared_start(atoms(head), atoms(empty)))
        ending = "".join(shared_end(atoms(tail), atoms(empty.removeprefix(kept))))
        head, opener, closer = kept, head.removeprefix(kept), tail.removesuffix(ending)

    before_json, _ = after_name({"probe_a": _NUMBER}).split("probe_a", 1)[1].split(str(_NUMBER))
    quoted = before_value == before_json + '"' and after_value.startswith('"')
    if quoted:
        before_value, after_value = before_json, after_value[1:]
    padding = "\n" * (
        before_value.endswith("\n") and after_value.startswith("\n") and bool(after_value.strip())
    )
    if before_value.count("string") == 1 and not re.search("true|false", before_value):
        before_json = before_value.replace("string", "{type}")
    fields: dict[str, Any] = {
        "before_key": before_key,
        "before_value": before_value.removesuffix(padding),
        "before_json": before_json.removesuffix(padding) if before_json != before_value else None,
        "after_value": after_value.removeprefix(padding),
        "padding": padding,
        "separator": separator,
        "open": opener,
        "close": closer,
        "cdata": "<![CDATA[" in render({"probe_a": "<&\n"}),
        "quoted": quoted,
        "entities": "&lt;&amp;" in render({"probe_a": "<&\n"}),
        "python": f"['{VALUE}']" in render({"probe_f": [VALUE]}),
    }
    yield _named(head, TaggedArguments(**fields)), written + closer
    listed = after_name({"probe_f": [VALUE]})
    if item := re.search(rf"(\w+){re.escape(before_value)}{VALUE}", listed):
        yield _named(head, NestedArguments(**fields, item=item[1])), written + closer

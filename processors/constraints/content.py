"""The grammar of a reply's content in each output format, and the check of the finished text."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import regex

from tokenlane.pipeline.request import OutputFormat
from tokenlane.processors.constraints import patterns
from tokenlane.processors.constraints.budget import SchemaFault, check_time
from tokenlane.processors.constraints.safe_regex import compile_pattern
from tokenlane.processors.constraints.simplify import simplify
from tokenlane.processors.constraints.validation import Validator
from tokenlane.processors.formats import grammar
from tokenlane.processors.formats.grammar import Grammar

_UNCHECKED = "a stop string ended it where the grammar may not have been complete"


@dataclass(frozen=True)
class Content:
    grammar: Grammar
    # From the text and whether a stop string ended it, to what is wrong with it.
    fault_in: Callable[[str, bool], str | None]


def constrain_content(wanted: OutputFormat) -> Content:
    """Raises `SchemaFault`."""
    value = wanted.value
    match wanted.kind:
        case "json":
            validator = Validator(value)
            return Content(
                grammar.json_value(simplify(validator).schema),
                lambda text, _: json_fault(text, validator),
            )
        case "choice":
            return Content(
                grammar.one_of(*map(grammar.text, dict.fromkeys(value))),
                lambda text, _: None if text in value else "it is none of the choices",
            )
        case "regex":
            return Content(_regex_grammar(value), _regex_check(value))
        case "grammar":
            ebnf = {"type": "grammar", "grammar": value}
            return Content(ebnf, lambda _, stopped: _UNCHECKED if stopped else None)
        case "tag":
            return _Tagged(value).content()


def json_fault(text: str, validator: Validator) -> str | None:
    try:
        return validator.fault_in(json.loads(text))
    except (ValueError, RecursionError) as error:
        return f"it is not JSON: {error}"


def _regex_grammar(pattern: str) -> Grammar:
    try:
        return grammar.regex(patterns.for_output(pattern))
    except regex.error as error:
        raise SchemaFault(f"the pattern is broken: {error}") from None


def _regex_check(pattern: str) -> Callable[[str, bool], str | None]:
    try:  # Engines differ on whether \w and \s reach past ASCII.
        readings = [compile_pattern(pattern.replace(r"\z", r"\Z"), x) for x in (regex.ASCII, 0)]
    except regex.error as error:
        raise SchemaFault(f"the pattern is broken: {error}") from None

    def fault_in(text: str, stopped: bool) -> str | None:
        try:
            matches = any(each.fullmatch(text, timeout=1, concurrent=True) for each in readings)
        except TimeoutError:  # The grammar has matched it, unless it was cut short.
            return _UNCHECKED if stopped else None
        return None if matches else "it does not match the pattern"

    return fault_in


def _kind(node: dict[str, Any]) -> Any:
    """Like xgrammar, tell a format that has no `type` by its keys."""
    implied = {"json_schema": "json_schema", "pattern": "regex", "value": "const_string"}
    return node.get("type") or next((kind for key, kind in implied.items() if key in node), None)


def _framed_json(parts: list[Any], place: int) -> Content:
    """One JSON value among constant strings."""
    before, after = (
        "".join(str(part.get("value")) for part in side)
        for side in (parts[:place], parts[place + 1 :])
    )
    inner = constrain_content(
        OutputFormat(kind="json", value=parts[place].get("json_schema"), param="")
    )

    def fault_in(text: str, stopped: bool) -> str | None:
        if not text.endswith(after):
            return "its end is missing"
        return inner.fault_in(text.removeprefix(before).removesuffix(after), stopped)

    return Content(grammar.sequence(before, inner.grammar, after), fault_in)


class _Tagged:
    """A structural tag, with each schema simplified and each tagged JSON value checked."""

    def __init__(self, root: Any) -> None:
        self._validators: dict[str, list[tuple[Validator, tuple[str, ...]]]] = {}
        self._root = root

    def content(self) -> Content:
        parts = self._root.get("elements") if self._root.get("type") == "sequence" else [self._root]
        if isinstance(parts, list) and all(isinstance(part, dict) for part in parts):
            kinds = [(_kind(part), part.get("style", "json")) for part in parts]
            if [kind for kind in kinds if kind[0] != "const_string"] == [("json_schema", "json")]:
                return _framed_json(parts, kinds.index(("json_schema", "json")))
        return Content(self._rewrite(self._root, "format"), self._fault_in)

    def _rewrite(self, node: Any, place: str, tag: Any = None) -> Any:
        if isinstance(node, list):
            return [self._rewrite(item, f"{place}[{i}]") for i, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        check_time()
        if not node:
            raise SchemaFault(f"{place} is empty")
        if _kind(node) == "regex" and isinstance(node.get("pattern"), str):
            return _regex_grammar(node["pattern"])
        if _kind(node) not in ("json_schema", "qwen_xml_parameter"):
            return {key: self._rewrite(item, f"{place}.{key}", node) for key, item in node.items()}
        style = node.get("style", "json" if _kind(node) == "json_schema" else "qwen_xml")
        try:
            validator = Validator(node.get("json_schema"))
            simplified = simplify(validator)
        except SchemaFault as fault:
            raise SchemaFault(f"the schema of {place}: {fault}") from None
        gaps = simplified.gaps | ({"any_order"} if node.get("any_order") else set())
        begin, end = (tag.get("begin"), tag.get("end")) if tag else (None, None)
        if style == "json" and begin and isinstance(begin, str) and isinstance(end, str | list):
            ends = (end,) if isinstance(end, str) else tuple(map(str, end))
            self._validators.setdefault(begin, []).append((validator, ends))
        elif gaps:
            raise SchemaFault(
                f"the schema of {place} uses `{min(gaps)}`, which can be enforced only on JSON "
                "that stands directly inside a tag"
            )
        bounded = grammar.json_value(simplified.schema, style)
        return bounded | {
            k: v for k, v in node.items() if k not in ("type", "json_schema") and v is not None
        }

    def _fault_in(self, text: str, stopped: bool) -> str | None:
        root, values = self._root, list(self._faults(text))
        if fault := next(filter(None, values), None):
            return fault
        tags = root.get("tags", [root])
        all_checked = all(str(tag.get("begin")) in self._validators for tag in tags)
        is_free = root.get("type") == "triggered_tags" and not root.get("at_least_one")
        complete = all_checked and (is_free or (values and root.get("type") != "sequence"))
        return _UNCHECKED if stopped and not complete else None

    def _faults(self, text: str) -> Iterator[str | None]:
        """For each tagged value."""
        begins = regex.compile(r"\L<begins>", begins=list(self._validators))
        position = 0
        while self._validators and (found := begins.search(text, position)):
            try:
                value, position = json.JSONDecoder().raw_decode(text, found.end())
            except (ValueError, RecursionError):
                yield f"what follows {found[0]!r} is not JSON"
                return
            faults = [
                validator.fault_in(value)
                if text.startswith(ends, position)
                else "a tag is not closed"
                for validator, ends in self._validators[found[0]]
            ]
            yield faults[0] if all(faults) else None

"""Takes apart a simplified schema, for notations that write each parameter by itself."""

from collections.abc import Callable
from typing import Any

from tokenlane.processors.formats.grammar import Grammar, one_of, optional, repeated, sequence

Schema = dict[str, Any]
# Beside `pattern`, which is over JSON text: the same for a string that is written unescaped.
BARE_PATTERN = "x-bare-pattern"
BARE_START = "x-bare-start"  # beside `minLength`: a pattern for a bare string's first characters
# In an object's schema: its keys may come in any order, and the engine may spend so many of a
# grammar's choices on that. In a grammar: the same for a list. An executor that does not know the
# key keeps the schema's order.
ANY_ORDER = "x-any-order"
_PLACE = "x-place"  # in the grammar of each member of such a list
# From a parameter's name and the alternatives of its value. No name: any name.
Parameter = Callable[[str | None, list[Schema]], Grammar]


def alternatives(schema: Schema, definitions: Schema) -> list[Schema]:
    """With no `anyOf` or `$ref` at the top, each complete by itself."""
    pending, seen, found = [schema], set(), []
    for each in pending:
        if "anyOf" in each:
            pending += each["anyOf"]
        elif "$ref" not in each:
            found.append(each | {"$defs": definitions} if definitions else each)
        elif each["$ref"] not in seen:
            seen.add(each["$ref"])
            pending.append(definitions[each["$ref"].rpartition("/")[2]])
    return found


def parameter_list(schema: Schema, parameter: Parameter, separator: str = "") -> Grammar:
    """Each parameter at most once, in the schema's order unless that has `ANY_ORDER`."""
    definitions, lists = schema.get("$defs", {}), []
    for each in alternatives(schema, definitions):
        required = each.get("required", ())
        items = [
            (parameter(name, alternatives(value, definitions)), name in required)
            for name, value in each.get("properties", {}).items()
        ]
        extra = each.get("additionalProperties", not each.keys() & {"properties"})
        if len(items) > 1 and ANY_ORDER in each:
            some = _unordered(items, separator, each[ANY_ORDER])
        elif items:
            some = _in_order(items, separator)
        elif extra is not False:
            free = parameter(None, alternatives({} if extra is True else extra, definitions))
            some = sequence(free, repeated(sequence(separator, free)))
        else:
            some = sequence()
        lists.append(some if required else optional(some))
    return one_of(*lists)


def _unordered(items: list[tuple[Grammar, bool]], separator: str, budget: int) -> Grammar:
    """The list in order, with notes from which the engine makes its own."""
    placed = [(item | {_PLACE: place}, needed) for place, (item, needed) in enumerate(items)]
    required = [place for place, (_, needed) in enumerate(items) if needed]
    notes = {"required": required, "separator": separator, "budget": budget}
    return _in_order(placed, separator) | {ANY_ORDER: notes}


def _in_order(items: list[tuple[Grammar, bool]], separator: str) -> Grammar:
    return _some_of(items, separator) if separator else _each_of(items, "")


def _each_of(items: list[tuple[Grammar, bool]], separator: str) -> Grammar:
    led = [(sequence(separator, item), required) for item, required in items]
    return sequence(*(item if required else optional(item) for item, required in led))


def _some_of(items: list[tuple[Grammar, bool]], separator: str) -> Grammar:
    """At least one, with the separator only between them. Halving keeps the grammar small."""
    if len(items) == 1:
        return items[0][0]
    middle = 1 if items[0][1] else len(items) // 2
    first, rest = items[:middle], items[middle:]
    skippable = not any(required for _, required in first)
    return one_of(
        sequence(_some_of(first, separator), _each_of(rest, separator)),
        _some_of(rest, separator) if skippable else None,
    )

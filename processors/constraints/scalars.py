"""Strings and numbers that satisfy several schemas at once, in keywords that xgrammar enforces."""

import math
from typing import Any

from tokenlane.processors.constraints import patterns
from tokenlane.processors.formats.parameters import BARE_PATTERN, BARE_START, Schema

# xgrammar counts longer strings only up to their first escape; see `lowering.py` in the engine.
_EXACT_LENGTH = 40
_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+|)(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]\d|\d)"
_HOST = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*"
# xgrammar knows these formats in JSON. The patterns are for strings that are written bare.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P(\d+[YMWD])+|P(\d+[YMD])*T(\d+[HMS])+",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "([0-9a-fA-F]{0,4}:){2,7}[0-9a-fA-F]{0,4}",
    "hostname": _HOST,
    "email": rf"[\w%+\-]+(\.[\w%+\-]+)*@{_HOST}",
    "uri": r"[a-zA-Z][a-zA-Z0-9+.\-]*:[\w.~:/?#@!$&'()*+,;=%\-]+",
}
_DECIMALS = 6  # xgrammar writes a number in a range with at most so many, and no exponent.
_LARGEST_BOUND = 2**53
_MOST_MULTIPLES = 256


def values_of(keyword: str, schemas: list[Schema]) -> list[Any]:
    return [schema[keyword] for schema in schemas if keyword in schema]


def counts(noun: str, schemas: list[Schema]) -> Schema | None:
    """`minNoun` and `maxNoun`. None if nothing satisfies them."""
    least = int(max(values_of(f"min{noun}", schemas), default=0))
    most = min(values_of(f"max{noun}", schemas), default=math.inf)
    if least > most:
        return None
    return ({f"min{noun}": least} if least else {}) | (
        {f"max{noun}": int(most)} if most < 2**31 else {}
    )


def string(schemas: list[Schema], gaps: set[str]) -> Schema | None:
    if (lengths := counts("Length", schemas)) is None:
        return None
    if given := values_of("pattern", schemas):
        limits = (lengths.get("minLength", 0), lengths.get("maxLength"))
        pattern, exact = patterns.anchor(given[0], *limits)
        if not exact or len(given) > 1:
            gaps.add("pattern")
        if pattern:
            return {
                "type": "string",
                "pattern": patterns.in_json(pattern),
                BARE_PATTERN: patterns.before_tag(pattern),
            }
    known = [name for name in values_of("format", schemas) if name in _FORMATS]
    if lengths and (known or max(lengths.values()) > _EXACT_LENGTH):
        gaps.update(lengths)
    if known:
        return {"type": "string", "format": known[0], BARE_PATTERN: _FORMATS[known[0]]}
    if least := min(lengths.get("minLength", 0), _EXACT_LENGTH):
        # `before_tag` counts `<` and the character after it as one, which a limit cannot allow.
        start = "[^<]" if "maxLength" in lengths else r"[\s\S]"
        lengths[BARE_START] = patterns.before_tag(f"{start}{{{least}}}")
    return {"type": "string", **lengths}


def number(kind: str, schemas: list[Schema], gaps: set[str]) -> Schema | None:
    (low, low_open), (high, high_open) = (
        _bound(schemas, "Minimum", 1),
        _bound(schemas, "Maximum", -1),
    )
    steps = values_of("multipleOf", schemas)
    whole_steps = [int(step) for step in steps if step == int(step)]
    if len(whole_steps) < len(steps) and not all(1 / step % 1 == 0 for step in steps):
        gaps.add("multipleOf")
    if kind == "integer" or whole_steps:
        kind = "integer"
        if math.isfinite(low):
            low, low_open = math.floor(low) + 1 if low_open else math.ceil(low), False
        if math.isfinite(high):
            high, high_open = math.ceil(high) - 1 if high_open else math.floor(high), False
    elif steps:
        gaps.add("multipleOf")
    if low > high or (low == high and (low_open or high_open)):
        return None
    result: Schema = {"type": kind}
    if kind == "number" and high - low < 10.0 ** (3 - _DECIMALS):
        gaps.add("maximum")
        return {"enum": [low]} if low == high else result
    for value, is_open, name in ((low, low_open, "Minimum"), (high, high_open, "Maximum")):
        if abs(value) < math.inf:
            within = max(min(value, _LARGEST_BOUND), -_LARGEST_BOUND)
            result[f"exclusive{name}" if is_open else name.lower()] = within
            if (within - value) * (1 if name == "Minimum" else -1) < 0:
                gaps.add(name.lower())
    if (step := math.lcm(*whole_steps)) == 1:
        return result
    if high - low <= step * _MOST_MULTIPLES:
        multiples = list(range(-(-int(low) // step) * step, int(high) + 1, step))
        return {"enum": multiples} if multiples else None
    if len(result) == 1 and step <= _MOST_MULTIPLES:  # xgrammar ignores it beside a range.
        return result | {"multipleOf": step}
    gaps.add("multipleOf")
    return result


def _bound(schemas: list[Schema], name: str, sign: int) -> tuple[float, bool]:
    """The tightest, and whether it is itself excluded."""
    bounds: list[tuple[float, bool]] = [(-math.inf, False)]
    for schema in schemas:
        exclusive = schema.get(f"exclusive{name}")
        if name.lower() in schema:  # In draft 4, `exclusive` is a flag on this one.
            bounds.append((sign * schema[name.lower()], exclusive is True))
        if exclusive is not None and not isinstance(exclusive, bool):
            bounds.append((sign * exclusive, True))
    value, is_open = max(bounds)
    return sign * value, is_open

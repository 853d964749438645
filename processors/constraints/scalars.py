"""Strings and numbers that satisfy several schemas at once, in keywords that xgrammar enforces."""

import math
from fractions import Fraction
from typing import Any

from tokenlane.processors.constraints import patterns
from tokenlane.processors.constraints.budget import SchemaFault, check_time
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
_MOST_COUNT = 2**31
_MOST_FAR_VALUES = 16
_MOST_DIGITS = 4000  # Python prints an integer of only a few more.
_TOO_LONG = 10**_MOST_DIGITS


def values_of(keyword: str, schemas: list[Schema]) -> list[Any]:
    return [schema[keyword] for schema in schemas if keyword in schema]


def counts(noun: str, schemas: list[Schema]) -> Schema | None:
    """`minNoun` and `maxNoun`. None if nothing satisfies them."""
    least = int(max(values_of(f"min{noun}", schemas), default=0))
    most = min(values_of(f"max{noun}", schemas), default=math.inf)
    if least > most:
        return None
    if least >= _MOST_COUNT:
        raise SchemaFault(f"its `min{noun}` is over the limit of {_MOST_COUNT - 1}")
    return ({f"min{noun}": least} if least else {}) | (
        {f"max{noun}": int(most)} if most < _MOST_COUNT else {}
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
    if len(whole_steps) < len(steps) and any(1 % Fraction(repr(step)) for step in steps):
        gaps.add("multipleOf")
    if kind == "integer" or whole_steps:
        kind = "integer"
        if low > -math.inf:
            low, low_open = math.floor(low) + 1 if low_open else math.ceil(low), False
        if high < math.inf:
            high, high_open = math.ceil(high) - 1 if high_open else math.floor(high), False
    elif steps:
        gaps.add("multipleOf")
    if low > high or (low == high and (low_open or high_open)):
        return None
    result: Schema = {"type": kind}
    # In fractions, since a bound may be an integer that no float can hold.
    width = Fraction(high) - Fraction(low) if -math.inf < low and high < math.inf else math.inf
    step = 1
    for each in whole_steps:
        check_time()
        if (step := math.lcm(step, each)) >= _TOO_LONG:
            raise SchemaFault(f"its `multipleOf` has more than {_MOST_DIGITS} digits")
    if low > _LARGEST_BOUND or high < -_LARGEST_BOUND:  # No range of xgrammar's reaches it.
        first = int(low if low > 0 else high)
        ahead = step if low > 0 else -step
        nearest = (-(-first // ahead) * ahead + ahead * n for n in range(_MOST_FAR_VALUES))
        excluded = (low if low_open else None, high if high_open else None)
        fitting = [n for n in nearest if low <= n <= high and n not in excluded]
        return {"enum": fitting} if fitting else None
    if kind == "number" and width < 10.0 ** (3 - _DECIMALS):
        gaps.add("maximum")
        return {"enum": [low]} if low == high else result
    for value, is_open, name in ((low, low_open, "Minimum"), (high, high_open, "Maximum")):
        if abs(value) < math.inf:
            within = max(min(value, _LARGEST_BOUND), -_LARGEST_BOUND)
            result[f"exclusive{name}" if is_open else name.lower()] = within
    if step == 1:
        return result
    if width <= step * _MOST_MULTIPLES:
        multiples = list(range(-(-int(low) // step) * step, int(high) + 1, step))
        return {"enum": multiples} if multiples else None
    if len(result) == 1 and step <= _MOST_MULTIPLES:  # xgrammar ignores it beside a range.
        return result | {"multipleOf": step}
    if step > _LARGEST_BOUND and low <= 0 <= high:
        return {"enum": [n for n in (0, step, -step) if low <= n <= high]}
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

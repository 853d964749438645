"""Rewrites any JSON Schema in the keywords that xgrammar really enforces.

Given `allOf`, keywords beside `$ref` and much else, xgrammar silently allows anything. Here each
place in a value is described by the list of all schemas that apply to it, and they are merged.
The result may allow less than the original: properties keep their order, and undeclared ones need
`additionalProperties`. Where it allows more, `gaps` names the keyword.
"""

from dataclasses import dataclass
from typing import Any

import regex
from referencing.exceptions import Unresolvable

from tokenlane.processors.constraints import patterns, scalars
from tokenlane.processors.constraints.budget import SchemaFault, check_time
from tokenlane.processors.constraints.safe_regex import compile_pattern, search
from tokenlane.processors.constraints.scalars import counts, values_of
from tokenlane.processors.constraints.validation import MALFORMED, Validator
from tokenlane.processors.formats.parameters import Schema

_MOST_PLACES = 20_000
_MOST_DEPTH = 64
_MOST_RIVALS = 32  # Past this, only the finished value is checked for fitting two of a `oneOf`.
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_IMPLIED_TYPES = {
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("pattern", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_UNEXPRESSED = (
    *("not", "if", "contains", "uniqueItems", "oneOf", "propertyNames", "patternProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
    *("unevaluatedProperties", "unevaluatedItems", "minProperties"),
)


@dataclass(frozen=True)
class Simplified:
    schema: Schema
    gaps: frozenset[str]


def simplify(
    validator: Validator, also: Schema | None = None, *, lenient: bool = False, plain: bool = False
) -> Simplified:
    """`lenient` passes over faults. `plain` keeps only the structure and the types."""
    try:
        builder = _Builder(validator, lenient=lenient, plain=plain)
        schema = builder.build([validator.schema, also or True], 0)
    except TimeoutError:
        raise SchemaFault("a pattern in it cannot be matched within the time limit") from None
    except MALFORMED:
        message = "a keyword that its draft does not know, or the target of a `$ref`, is malformed"
        raise SchemaFault(message) from None
    if schema is None:
        raise SchemaFault("no value satisfies it")
    definitions = {name: builder.definitions[name] for name in sorted(builder.referenced)}
    if None in definitions.values():
        raise SchemaFault("no value satisfies a schema that refers to itself")
    return Simplified(
        schema | ({"$defs": definitions} if definitions else {}), frozenset(builder.gaps)
    )


class _Builder:
    """Its methods give None for what no value satisfies."""

    def __init__(self, validator: Validator, *, lenient: bool, plain: bool) -> None:
        self.gaps: set[str] = set()
        self.definitions: dict[str, Schema | None] = {}
        self.referenced: set[str] = set()
        self._validator, self._lenient, self._plain = validator, lenient, plain
        self._resolver = validator.resolver
        self._names: dict[tuple[int, ...], str] = {}
        self._places = 0

    def build(self, given: list[Any], depth: int) -> Schema | None:
        if depth > _MOST_DEPTH:
            raise SchemaFault(f"it is nested deeper than the limit of {_MOST_DEPTH}")
        if (schemas := self._flatten(given)) is None:
            return None
        key = tuple(id(schema) for schema in schemas if _says_something(schema))
        if name := self._names.get(key):  # a second use, or a schema that holds itself
            if name in self.definitions and not _is_compound(self.definitions[name]):
                return self.definitions[name]
            self.referenced.add(name)
            return {"$ref": f"#/$defs/{name}"}
        name = self._names[key] = f"d{len(self._names)}"
        self.definitions[name] = self._choose(schemas, frozenset(), depth)
        return self.definitions[name]

    def _flatten(self, given: list[Any]) -> list[Schema] | None:
        pending, found = list(given), dict[int, Schema]()
        for schema in pending:
            check_time()
            if schema is False or (isinstance(schema, dict) and schema.get("not") in ({}, True)):
                return None
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                pending += schema.get("allOf", ())
                if "$ref" in schema:
                    pending.append(self._follow(schema["$ref"]))
        return list(found.values())

    def _follow(self, reference: Any) -> Any:
        try:
            target = self._resolver.lookup(str(reference)).contents
        except (Unresolvable, ValueError, TypeError, AttributeError):
            if self._lenient:
                return True
            raise SchemaFault(
                f"`$ref` {reference!r:.200} is not in it, and none is fetched"
            ) from None
        if not (isinstance(target, dict | bool) or self._lenient):
            raise SchemaFault(f"`$ref` {reference!r:.200} points at something that is no schema")
        return target

    def _choose(self, schemas: list[Schema], chosen: frozenset[Any], depth: int) -> Schema | None:
        """Moves all else into the branches of each `anyOf` and `oneOf`."""
        check_time()
        self._places += 1
        if self._places > _MOST_PLACES:
            raise SchemaFault(f"it has more than the limit of {_MOST_PLACES} parts once expanded")
        self.gaps.update(
            k for schema in schemas for k in _UNEXPRESSED if schema.get(k, False) is not False
        )
        for schema in schemas:
            for keyword in ("anyOf", "oneOf"):
                if keyword in schema and (id(schema), keyword) not in chosen:
                    merged = (self._flatten([*schemas, branch]) for branch in schema[keyword])
                    now = chosen | {(id(schema), keyword)}
                    branches = [
                        self._choose(each, now, depth) for each in merged if each is not None
                    ]
                    return _any_of(_apart(branches) if keyword == "oneOf" else branches)
        listed = [[value] for value in values_of("const", schemas)] + values_of("enum", schemas)
        if listed:
            valid = listed[0]
            for rest in (_unsettled(schema, listed[0]) for schema in schemas):
                valid = self._satisfying(rest, valid)
            return {"enum": valid} if valid else None
        if (kinds := _types(schemas)) is None:
            return {}
        if self._lenient and True in values_of("nullable", schemas):  # OpenAPI's spelling
            kinds.append("null")
        return _any_of([self._typed(kind, schemas, depth + 1) for kind in kinds])

    def _satisfying(self, schema: Schema, values: list[Any]) -> list[Any]:
        if schema.keys() <= {"type", "title", "description", "default"} and (
            "type" not in schema
            or (schema["type"] == "string" and all(isinstance(v, str) for v in values))
        ):
            return values  # as nearly always, and however many they are
        return [v for v in values if check_time() and not self._validator.fault_under(schema, v)]

    def _typed(self, kind: str, schemas: list[Schema], depth: int) -> Schema | None:
        if kind == "object":
            return self._object(schemas, depth)
        if kind == "array":
            return self._array(schemas, depth)
        if self._plain or kind in ("boolean", "null"):
            return {"type": kind}
        if kind != "string":
            return scalars.number(kind, schemas, self.gaps)
        usable = [s if self._compiles(s.get("pattern", "")) else {} for s in schemas]
        try:
            return scalars.string(usable, self.gaps)
        except regex.error:  # It is valid as a whole, in a syntax that we cannot take apart.
            self.gaps.add("pattern")
            return {"type": "string"}

    def _compiles(self, pattern: str) -> bool:
        try:
            compile_pattern(pattern)
        except regex.error as error:
            if self._lenient:
                return False
            raise SchemaFault(f"the pattern {pattern!r:.200} is broken: {error}") from None
        return True

    def _object(self, schemas: list[Schema], depth: int) -> Schema | None:
        required = [
            n for names in values_of("required", schemas) if isinstance(names, list) for n in names
        ]
        for keyword in ("dependentRequired", "dependencies"):
            for needs in values_of(keyword, schemas):
                check_time()
                required = list(dict.fromkeys(required))
                required += [
                    n for name in required if isinstance(needs.get(name), list) for n in needs[name]
                ]
        declared = [name for listed in values_of("properties", schemas) for name in listed]
        naming = self._flatten(values_of("propertyNames", schemas)) or []
        declared += [
            name for names in values_of("enum", naming) for name in names if isinstance(name, str)
        ]
        properties, needed = {}, dict.fromkeys(required)
        for name in dict.fromkeys(declared + required):
            value = self.build(
                [x for schema in schemas for x in self._applying(schema, name)], depth
            )
            if value is not None:
                properties[name] = value
            elif name in needed:
                return None
        if (sizes := counts("Properties", schemas)) is None:
            return None
        result: Schema = {"type": "object", "properties": properties}
        result |= {"required": list(needed)} if required else {}
        extras = values_of("additionalProperties", schemas)
        keyed = [item for each in values_of("patternProperties", schemas) for item in each.items()]
        keyed = keyed or [
            (pattern, next(iter(extras), True)) for pattern in values_of("pattern", naming)
        ]
        if keyed and not (properties or self._plain) and all(self._compiles(p) for p, _ in keyed):
            keys = [(patterns.anchor(p)[0], self.build([s], depth)) for p, s in keyed]
            return result | {
                "patternProperties": {
                    patterns.in_json(k): v for k, v in keys if k and v is not None
                }
            }
        too_few = len(properties) < sizes.get("minProperties", 0)
        is_open = (extras or too_few or not declared) and not values_of("enum", naming)
        extra = self.build(extras, depth) if is_open and not keyed else None
        if extra is None and too_few:
            return None
        return result | sizes | {"additionalProperties": False if extra is None else extra or True}

    def _applying(self, schema: Schema, name: str) -> list[Any]:
        keyed = schema.get("patternProperties", {})
        found = [keyed[p] for p in keyed if self._compiles(p) and search(p, name)]
        found += [schema["properties"][name]] if name in schema.get("properties", ()) else []
        return found or [schema.get("additionalProperties", True)]

    def _array(self, schemas: list[Schema], depth: int) -> Schema | None:
        shapes = [
            (s["items"], s.get("additionalItems", True))
            if isinstance(s.get("items"), list)
            else (s.get("prefixItems", []), s.get("items", True))
            for s in schemas
        ]
        prefix: list[Schema] = []
        rest = None
        for index in range(max(len(first) for first, _ in shapes)):
            item = self.build(
                [f[index] if index < len(f) else others for f, others in shapes], depth
            )
            if item is None:
                break
            prefix.append(item)
        else:
            rest = self.build([others for _, others in shapes], depth)
        sizes = counts("Items", [*schemas, {"maxItems": len(prefix)} if rest is None else {}])
        if sizes is None:
            return None
        prefix = prefix[: sizes.get("maxItems")]
        result = {"type": "array", "items": False if rest is None else rest, **sizes}
        return result | ({"prefixItems": prefix} if prefix else {})


def _says_something(schema: Schema) -> bool:
    return bool(schema.keys() - {"$ref", "allOf", "description", "title", "default"})


def _is_compound(schema: Schema | None) -> bool:
    return schema is not None and bool(schema.keys() & {"properties", "items", "anyOf"})


def _unsettled(schema: Schema, values: list[Any]) -> Schema:
    """Checking each of a long list's values, or branches, against that list would be quadratic."""
    settled = {"anyOf", "allOf", "$ref", "$defs", "definitions"}  # They have been merged.
    if len(schema.get("oneOf", ())) > _MOST_RIVALS:
        settled.add("oneOf")
    if schema.keys() & {"unevaluatedProperties", "unevaluatedItems"}:
        settled.clear()
    return {k: x for k, x in schema.items() if x is not values and k not in settled}


def _types(schemas: list[Schema]) -> list[str] | None:
    """None: any."""
    stated = [[each] if isinstance(each, str) else each for each in values_of("type", schemas)]
    if not stated:
        implied = _IMPLIED_TYPES.items()
        return [
            kind for kind, keys in implied if any(k in s for k in keys for s in schemas)
        ] or None
    kinds = [k for k in _TYPES if all(k in s or (k == "integer" and "number" in s) for s in stated)]
    return [kind for kind in kinds if kind != "integer" or "number" not in kinds]


def _any_of(branches: list[Schema | None]) -> Schema | None:
    possible = [branch for branch in branches if branch is not None]
    return {"anyOf": possible} if len(possible) > 1 else next(iter(possible), None)


def _apart(branches: list[Schema | None]) -> list[Schema | None]:
    """For `oneOf`: an object may not have an optional property that would fit it to a rival."""
    results: list[Schema | None] = []
    for branch in branches:
        check_time()
        if branch and branch.get("additionalProperties") is False:
            own = set(branch.get("required", ()))
            rivals = (set(other.get("required", ())) - own for other in branches if other)
            telling = {
                min(names) for names in rivals if names and names <= branch["properties"].keys()
            }
            kept = {name: x for name, x in branch["properties"].items() if name not in telling}
            branch = branch | {"properties": kept}
        results.append(branch)
    return results

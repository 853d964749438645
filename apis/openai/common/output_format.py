"""Reads the many spellings of a constraint into one `OutputFormat`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tokenlane.apis.http.body import convert, invalid, refuse_unsupported
from tokenlane.apis.http.surrogates import decode_json
from tokenlane.pipeline.request import OutputFormat

_Text = Annotated[str, Meta(min_length=1)]

_STRUCTURED = {name: name for name in ("choice", "grammar", "regex", "json", "json_object")}
_STRUCTURED["structural_tag"] = "tag"
_OLDER = {
    **{"regex": "regex", "ebnf": "grammar", "grammar": "grammar", "json_schema": "json"},
    **{f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")},
    "structural_tag": "tag",
}
_OWN_WHITESPACE = "whitespace is either bounded or off (`disable_any_whitespace`)"


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"] = "text"
    json_schema: dict[str, Any] | None = None
    schema: Any = None
    structural_tag: Any = None


class _Tag(Struct):
    begin: _Text
    end: str
    schema: Any

    def format(self, at: str) -> dict[str, Any]:
        content = {"type": "json_schema", "json_schema": _schema(self.schema, f"{at}.schema")}
        return {"type": "tag", "begin": self.begin, "content": content, "end": self.end}


def read_output_format(
    fields: Mapping[str, Any], response_format: tuple[str, Any] | None = None
) -> OutputFormat | None:
    structured = convert(fields.get("structured_outputs", {}), dict[str, Any], "structured_outputs")
    refuse_unsupported(fields, {"guided_whitespace_pattern": _OWN_WHITESPACE})
    if structured.get("whitespace_pattern"):
        raise invalid("structured_outputs.whitespace_pattern", _OWN_WHITESPACE)
    explicit = [(name, kind, fields[name]) for name, kind in _OLDER.items() if name in fields]
    explicit += [
        (f"structured_outputs.{name}", kind, structured[name])
        for name, kind in _STRUCTURED.items()
        if structured.get(name) is not None and (name, structured[name]) != ("json_object", False)
    ]
    if len(explicit) > 1:
        raise invalid(explicit[1][0], f"it cannot go with `{explicit[0][0]}`; give one constraint")
    if not explicit and structured.keys() - {*_STRUCTURED, *_OPTIONS}:
        raise invalid("structured_outputs", f"it needs one of {', '.join(_STRUCTURED)}")
    at, given = response_format or ("response_format", fields.get("response_format", {}))
    found = explicit[0] if explicit else _response_format(at, given)
    if found is None:
        return None
    switch = "disable_any_whitespace"
    compact = convert(structured.get(switch) or fields.get(switch, False), bool, switch)
    wanted = _read(*found, compact_json=compact)
    return wanted if explicit else replace(wanted, **_labels(given))


def _labels(response_format: Mapping[str, Any]) -> dict[str, str]:
    """They stand beside the schema: in `json_schema` on Chat, and at the top on Responses."""
    wrapper = response_format.get("json_schema") or {}
    beside = wrapper if "schema" in wrapper else response_format
    return {key: beside[key] for key in ("name", "description") if isinstance(beside.get(key), str)}


_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")


def _response_format(at: str, value: Any) -> tuple[str, str, Any] | None:
    given = convert(value, _ResponseFormat, at)
    if given.type == "structural_tag":
        return at, "tag", value if given.structural_tag is None else given.structural_tag
    wrapper = given.json_schema or {}
    unwrapped = (
        wrapper if wrapper.keys() & {"type", "properties", "anyOf", "$ref"} else given.schema
    )
    schema = wrapper.get("schema", unwrapped)
    if given.type == "text":
        if schema is not None or ("type" not in value and value):
            raise invalid(f"{at}.type", "it must say which format is wanted")
        return None
    if schema is None and given.type == "json_schema":
        raise invalid(
            f"{at}.json_schema.schema" if at == "response_format" else f"{at}.schema",
            "it is missing",
        )
    return (at, "json_object", True) if schema is None else (at, "json", schema)


def _read(at: str, kind: str, value: Any, *, compact_json: bool) -> OutputFormat:
    def wanted(kind: Any, value: Any) -> OutputFormat:
        return OutputFormat(kind=kind, value=value, param=at, compact_json=compact_json)

    if kind == "json_object":
        convert(value, bool, at)
        return wanted("json", {"type": "object"})
    if kind == "json":
        return wanted(kind, _schema(value, at))
    if kind == "tag":
        return wanted(kind, _structural_tag(convert(_decoded(value, at), dict[str, Any], at), at))
    given = convert(value, list[str], at) if kind == "choice" else convert(value, str, at)
    if not given or (kind == "grammar" and not str(given).strip()):
        raise invalid(at, "it is empty")
    return wanted(kind, given)


def _decoded(value: Any, at: str) -> Any:
    """Some clients send JSON as a string."""
    try:
        return decode_json(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(at, f"it is a string that is not JSON ({error})") from None


def _schema(value: Any, at: str) -> Any:
    if not isinstance(schema := _decoded(value, at), dict | bool):
        raise invalid(at, "a schema must be an object")
    return schema


def _structural_tag(payload: dict[str, Any], at: str) -> dict[str, Any]:
    if "format" in payload:
        return convert(payload["format"], dict[str, Any], f"{at}.format")
    key = next((key for key in ("structures", "tags") if key in payload), None)
    if key is None:
        return convert(payload, _Tag, at).format(at)
    if not (tags := convert(payload[key], list[_Tag], f"{at}.{key}")):
        raise invalid(f"{at}.{key}", "it is empty")
    begins = sorted({tag.begin for tag in tags})
    # A tag may match only one trigger, so a `begin` that extends another shares that one's.
    triggers = begins[:1]
    for begin in begins:
        triggers += [] if begin.startswith(triggers[-1]) else [begin]
    if key == "structures" or "triggers" in payload:
        triggers = convert(payload.get("triggers"), list[_Text], f"{at}.triggers")
    formats = [tag.format(f"{at}.{key}[{index}]") for index, tag in enumerate(tags)]
    return {"type": "triggered_tags", "triggers": triggers, "tags": formats}

"""SGLang's fields for sessions and disaggregated prefill, which go to its engine as they are."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct, to_builtins

from tokenlane.apis.http.body import convert, invalid
from tokenlane.pipeline.json_object import Json

_Port = Annotated[int, Meta(ge=0, le=65_535)]
_Room = Annotated[int, Meta(ge=0)]


class EngineFields(Struct, kw_only=True, omit_defaults=True):
    """A list has a value for each prompt."""

    session_params: dict[str, Any] | None = None
    bootstrap_host: str | list[str | None] | None = None
    bootstrap_port: _Port | list[_Port | None] | None = None
    bootstrap_room: _Room | list[_Room | None] | None = None


def engine_fields(fields: Mapping[str, Any], prompt: int = 0, prompts: int = 1) -> Json:
    """For one of the body's prompts. As in SGLang, one room stands for a run of them."""
    given = {name: fields[name] for name in EngineFields.__struct_fields__ if name in fields}
    found = {}
    for name, value in to_builtins(convert(given, EngineFields)).items() if given else ():
        if isinstance(value, list) and value:
            if len(value) != prompts:
                raise invalid(name, f"a list needs one value for each prompt, so {prompts}")
            value = value[prompt]
        elif name == "bootstrap_room" and isinstance(value, int):
            value += prompt
        if value not in (None, "", [], {}):
            found[name] = value
    if found and fields.get("n", 1) != 1:
        raise invalid(next(iter(found)), "it names one sequence, so `n` must be 1")
    return found

"""Lists that clients read a page at a time."""

from collections.abc import Sequence
from typing import Annotated, Literal

from litestar.types import ASGIApp
from msgspec import Meta, Struct

from tokenlane.apis.http.long_json import mapped
from tokenlane.apis.http.replies import respond_with_json
from tokenlane.pipeline.json_object import Json


class PageQuery(Struct):
    """`after` and `before` are ids in the list."""

    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None
    before: str | None = None


def list_object(page: Sequence[Json], *, has_more: bool) -> Json:
    first, last = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    return {
        "object": "list",
        "data": page,
        "first_id": first,
        "last_id": last,
        "has_more": has_more,
    }


def respond_with_items(page: Sequence[Json], *, has_more: bool) -> ASGIApp:
    """For a page whose items may each be megabytes."""
    items = mapped(page, lambda item: item)
    return respond_with_json(list_object(page, has_more=has_more) | {"data": items})

"""What a reply is held to, while it is generated and once it is finished."""

from collections.abc import Callable

from msgspec import Struct


class Constraint(Struct, frozen=True, kw_only=True):
    # Structural tag formats in JSON. The first that compiles is used: the later ones are looser,
    # but only about tools that are not strict.
    grammars: tuple[bytes, ...]
    param: str  # the request field to blame
    compact_json: bool = False
    essential: bool = True  # False: an executor that has no grammars may go without it
    cache_salt: str = ""


class Outcome(Struct, frozen=True):
    """A reply that ended by itself, not at the token limit."""

    text: str
    calls: list[tuple[str, str]]  # names and arguments
    stopped_by_processor: bool


# Raises `RequestError`. It may be slow, so it runs off the event loop.
Check = Callable[[Outcome], None]

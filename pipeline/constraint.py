"""What a reply is held to, while it is generated and once it is finished."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct


class ToolGrammars(Protocol):
    """A constraint in parts, so that a tool's grammar need be compiled only once it is called.

    Its methods may be slow, so never call them on the event loop.
    """

    count: int
    first: Sequence[str]  # the tools that are worth compiling before the reply begins
    content: bytes | None  # the grammar of the output format, alone

    def cues(self) -> Mapping[str, Sequence[str]]:
        """For each tool: the texts, ending in its name, after which its grammar is needed."""

    def alone(self, name: str) -> Sequence[bytes]:
        """What follows a tool's name, from the most exact grammar to the loosest."""

    def whole(self, chosen: Mapping[str, int]) -> bytes:
        """With these tools, each at that place in `alone`. Others' calls go as far as a cue."""


class Constraint(Struct, frozen=True, kw_only=True):
    """An executor enforces the first of its grammars that it can compile."""

    # Structural tag formats in JSON. The first that compiles is used: the later ones are looser,
    # but only about tools that are not strict.
    grammars: Sequence[bytes]  # With tools, each is built when it is first read.
    param: str  # the request field to blame
    compact_json: bool = False
    essential: bool = True  # False: an executor that has no grammars may go without it
    spaced: bool = False  # whether the answer may begin with whitespace of its own
    cache_salt: str = ""
    tools: ToolGrammars | None = None


class Outcome(Struct, frozen=True):
    """A reply that ended by itself, not at the token limit."""

    text: str
    calls: list[tuple[str, str]]  # names and arguments
    stopped_by_processor: bool
    unparsed: int = 0  # calls that began but could not be read


# Raises `RequestError`. It may be slow, so it runs off the event loop.
Check = Callable[[Outcome], None]

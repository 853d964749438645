"""Finds the markers around a model's reasoning."""

import re

from tokenlane.processors.formats.derivation.atoms import is_marker, units
from tokenlane.processors.formats.derivation.turns import (
    NAME,
    ONE_CALL,
    TEXT,
    THOUGHT,
    Turns,
)
from tokenlane.processors.formats.reasoning_format import ReasoningFormat

DERIVED = "derived"

_NAMED = re.compile(r"<(?:[\w|]+[:|_])?(?:think|thought|reason)[\w:|]*>", re.IGNORECASE)


def around_reasoning(turns: Turns) -> tuple[str, str] | None:
    """What a turn has before its reasoning, and between that and its text or call."""
    for turn, follows in (
        (turns.turn(TEXT, reasoning=THOUGHT), TEXT),
        (turns.turn("", ONE_CALL, THOUGHT), NAME),
    ):
        before, _, rest = turn.partition(THOUGHT)
        if follows in rest:
            return before.strip(), rest.partition(follows)[0].strip()
    return None


def derive_reasoning(turns: Turns) -> ReasoningFormat | None:
    opener, closer = _from_history(turns) or _from_prompt(turns) or ("", "")
    if not (opener and closer):
        return None
    # Each level of effort may open it with a marker of its own.
    prompts = (turns.prompt(**{x.variable: y}) for x in turns.profile.efforts for y in x.levels)
    ends = dict.fromkeys(x.strip() for prompt in prompts for x in units(prompt)[-1:])
    others = [x for x in ends if x != opener and _NAMED.fullmatch(x)]
    pairs = tuple((x, _closer_of(x)) for x in others if closer == _closer_of(opener))
    return ReasoningFormat(name=DERIVED, open=opener, close=closer, others=pairs)


def _from_history(turns: Turns) -> tuple[str, str] | None:
    if (found := around_reasoning(turns)) is None or not found[1]:
        return None
    before, after = found
    last = turns.header_end()  # With nothing before it in the turn, the prompt has opened it.
    opener = before or turns.prompted().strip() or last * is_marker(last)
    text_open = turns.turn(TEXT).partition(TEXT)[0].strip()
    beside_text = THOUGHT in turns.turn(TEXT, reasoning=THOUGHT)
    closer = after.removesuffix(text_open).strip()
    if beside_text and closer and opener not in text_open:
        return opener, closer
    first = units(after)[0]
    return opener, first if is_marker(first) else after


def _from_prompt(turns: Turns) -> tuple[str, str] | None:
    """For a template that leaves past reasoning out, but opens a block or cuts turns at its end."""
    off: dict[str, object] = dict.fromkeys(turns.profile.switches, False)
    off |= {x.variable: x.nearest("none", False) for x in turns.profile.efforts}
    opened, closed = turns.prompted().strip(), turns.prompted(**off).strip()
    if len(pair := units(closed)) == 2 and opened in ("", pair[0]) and all(map(is_marker, pair)):
        return pair[0], pair[1].strip()
    if opened != closed and len(units(opened)) == len(units(closed)) == 1 and is_marker(opened):
        return opened, closed
    source = turns.probed.template.source
    if _NAMED.fullmatch(opened):
        return opened, _closer_of(opened)
    named = _NAMED.findall(source.replace("</", "<"))
    quoted = (x for x in named if re.search(rf"['\"]{re.escape(_closer_of(x))}['\"]", source))
    return next(((opener, _closer_of(opener)) for opener in quoted), None)


def _closer_of(opener: str) -> str:
    bar = "|" * opener.startswith("<|")
    return f"{opener[0]}{bar}/{opener[1 + len(bar) :]}"

"""Free text with triggers and barred strings, as plain rules: one for each state of a matcher."""

from tokenlane.engine.grammar.compilation.ebnf import (
    ANY,
    Characters,
    Choices,
    FreeText,
    Item,
    Reference,
)
from tokenlane.engine.grammar.compilation.lowering import Refused

_MOST_STATES = 20_000

# The longest end of the text that begins a watched string, and how many characters may follow.
_State = tuple[str, int | None]


def free_text_rules(name: str, free: FreeText) -> dict[str, Choices]:
    watched = [*free.excludes, *free.triggers]
    longer: dict[str, list[str]] = {}  # for each beginning of one, those with a character more
    for beginning in sorted({x[:length] for x in watched for length in range(1, len(x) + 1)}):
        longer.setdefault(beginning[:-1], []).append(beginning)
    start: _State = ("", free.most_characters)
    names, pending = {start: name}, [start]

    def going_to(state: _State) -> Item:
        if state not in names:
            if len(names) > _MOST_STATES:
                raise Refused("it is too large to write out for llama.cpp")
            names[state] = f"{name}/{len(names)}"
            pending.append(state)
        return Item(Reference(names[state]))

    rules: dict[str, Choices] = {}
    while pending:
        held, room = state = pending.pop()
        choices = rules[names[state]] = [[]]  # It may end anywhere.
        if room == 0:
            continue
        room = room and room - 1
        # Longer ends come last, and so win.
        ends = [held[index:] for index in range(len(held), -1, -1)]
        moves = {x[-1]: x for end in ends for x in longer.get(end, ())}
        for character, reached in moves.items():
            if trigger := next(filter(reached.endswith, free.triggers), None):
                after = [going_to(("", room))] if free.loops else []
                choices.append([Item(character), Item(Reference(free.triggers[trigger])), *after])
            elif not reached.endswith(tuple(free.excludes)):
                choices.append([Item(character), going_to((reached, room))])
        others = Characters(tuple((x, x) for x in moves), negated=True) if moves else ANY
        choices.append([Item(others), going_to(("", room))])
    return rules

"""Parts a turn's calls from the rest of it: an empty thought, an empty text, and its end."""

import re
from collections.abc import Collection, Sequence
from itertools import takewhile

from tokenlane.processors.formats.derivation.atoms import is_marker, shared_end, units
from tokenlane.processors.formats.derivation.turns import NAME, ONE_CALL, TEXT, VALUE, Call, Turns
from tokenlane.processors.formats.harmony import Harmony
from tokenlane.processors.formats.reasoning_format import ReasoningFormat

_MOST_CLOSERS = 3
_SIDES = re.compile(r"begin|start|open|prefix|end|stop|close|suffix|[\W_]", re.IGNORECASE)


class Frames:
    """Of one template, with the model's reasoning format and the spellings of its end tokens."""

    def __init__(
        self, turns: Turns, reasoning: ReasoningFormat | None, end_tokens: Collection[str]
    ) -> None:
        self.turns, self.reasoning, self._end_tokens = turns, reasoning, end_tokens
        before, found, after = self._after_reasoning(turns.turn(TEXT)).partition(TEXT)
        self.text_open = before if found and not isinstance(reasoning, Harmony) else ""
        self._text_end = after.rstrip()
        ending = units(self._before_end_token(after if after.strip() else turns.earlier_turn()))
        most = _MOST_CLOSERS if after.strip() else 1
        self.text_closers = tuple(x.strip() for x in takewhile(is_marker, ending[:most]))
        if reasoning and reasoning.answer_close:
            self.text_closers = (reasoning.answer_close, *self.text_closers)
        self.stop_token = ""  # that ends a turn of calls in place of the usual one
        self._call_end = self._find_call_end()

    def calls(self, calls: Sequence[Call]) -> str:
        """Only the calls. Empty if the template fails on them."""
        text = self._after_reasoning(self.turns.turn("", calls)).rstrip()
        if self.text_open.strip() and text.startswith(self.text_open.strip()):
            text = self._after_closers(text.removeprefix(self.text_open.strip()))
        return text.removesuffix(self._call_end or self._text_end).strip()

    def lead(self) -> str | None:
        """What stands between text and calls. None if the template does not write both."""
        after, calls = self.turns.turn(TEXT, ONE_CALL).partition(TEXT)[2], self.calls(ONE_CALL)
        if calls not in after:
            return None
        lead = after.partition(calls)[0]
        return self._after_closers(lead) if lead.strip() else lead

    def _after_closers(self, text: str) -> str:
        for closer in self.text_closers:
            text = text.lstrip().removeprefix(closer) if text.lstrip().startswith(closer) else text
        return text

    def _after_reasoning(self, turn: str) -> str:
        if not (x := self.reasoning) or isinstance(x, Harmony):
            return turn
        opener, label, closer = map(re.escape, (x.open, x.label, x.close))
        return re.sub(rf"\A\s*(?:{opener}(?:{label})?)?\s*(?:{closer})?\s*", "", turn)

    def _before_end_token(self, text: str) -> str:
        return min([text, *(text.partition(token)[0] for token in self._end_tokens)], key=len)

    def _find_call_end(self) -> str:
        after = self.turns.turn("", ONE_CALL).rpartition(VALUE)[2].rstrip()
        pieces = units(after)
        if self._text_end.strip() and after.endswith(self._text_end.strip()):
            end = self._text_end.strip()
        else:
            ours, usual = ([x.strip() for x in units(y)] for y in (after, self._text_end))
            end = "".join(pieces[len(pieces) - len(shared_end(ours, usual)) :])
        last = "".join(pieces[-1:]).strip()
        if not end and is_marker(last):
            if self.turns.earlier_turn().lstrip().startswith(last):
                end = last
            elif self._text_end.strip() and not self._closes_calls(last):
                end = self.stop_token = last
        return max(end, after[len(self._before_end_token(after)) :], key=len)

    def _closes_calls(self, marker: str) -> bool:
        """As opposed to the turn: it follows each call, or is named after an opener."""
        text = self.turns.turn("", ONE_CALL * (1 + self.turns.profile.parallel_calls))
        stems = [_SIDES.sub("", each).lower() for each in units(text.partition(NAME)[0])]
        return (
            marker.startswith("</")
            or text.count(marker) > 1
            or _SIDES.sub("", marker).lower() in stems
        )

"""Finds what stands around and between a template's calls, and makes a format of it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tokenlane.processors.formats.derivation.atoms import is_marker, split_between
from tokenlane.processors.formats.derivation.bodies import guess_bodies
from tokenlane.processors.formats.derivation.frames import Frames
from tokenlane.processors.formats.derivation.readback import misread
from tokenlane.processors.formats.derivation.reasoning import DERIVED
from tokenlane.processors.formats.derivation.turns import IDS, NAME, ONE_CALL, Call
from tokenlane.processors.formats.framing import SLOT, words
from tokenlane.processors.formats.tool_format import Layout, ToolFormat

_ID = re.compile("|".join(IDS))
_COUNT = re.compile(r"(?<![0-9])[0-3](?![0-9])")


def derive_tool_format(frames: Frames) -> ToolFormat | None:
    """The first guess that reads the template's calls back."""
    guesses = (_as_format(layouts, frames) for layouts in _guess_layouts(frames))
    return next((guess for guess in guesses if misread(guess, frames) is None), None)


def _guess_layouts(frames: Frames) -> Iterator[list[Layout]]:
    def written(calls: list[Call], numbered: bool) -> str:
        text = _ID.sub("{id}", frames.calls(calls))
        return _COUNT.sub("{index}", text) if numbered else text

    def one(numbered: bool, arguments: dict[str, Any]) -> str:
        return written([(NAME, arguments)], numbered)

    for numbered in (False, True):
        for body, text in guess_bodies(partial(one, numbered)):
            before, _, after = written(ONE_CALL, numbered).partition(text)
            alone = Layout(call_open=before, body=body, call_close=after, parallel=False)
            if not frames.turns.profile.parallel_calls:
                yield [alone]
                continue
            # With three, a call's number shows as a difference between the two gaps.
            match written(ONE_CALL * 3, numbered).split(text):
                case [first, between, again, last] if between == again:
                    call_close, separator, call_open = split_between(between, first, last)
                    several = Layout(
                        open=first.removesuffix(call_open),
                        call_open=call_open,
                        body=body,
                        call_close=call_close,
                        separator=separator,
                        close=last.removeprefix(call_close),
                    )
                    yield [several] if (first, last) == (before, after) else [several, alone]


def _as_format(layouts: list[Layout], frames: Frames) -> ToolFormat:
    layouts = [_with_marker(layout, frames) for layout in layouts]
    first, lead = layouts[0], frames.lead()
    closers = [*frames.text_closers, *filter(None, [frames.stop_token])]
    if lead is None:  # Where each call is a message, the same must part the text from the first.
        lead = first.separator if is_marker(first.separator) and not words(first.open) else "\n"
    if not lead.strip():
        joins_text = first.bare and "\n" not in lead
        layouts[0] = replace(first, lead=lead, anywhere=joins_text)
    elif first.bare:
        layouts.append(replace(first, open=lead.lstrip() + first.open, anywhere=True))
    else:
        closers.append(lead.strip())
    if not first.bare and frames.reasoning and closers:
        # Where reasoning ends with the header of a new message, so may text.
        before, _, header = frames.reasoning.close.partition(closers[0])
        closers += [header] * (not before and is_marker(header))
    return ToolFormat(
        name=DERIVED,
        layouts=tuple(layouts),
        stop_tokens=tuple(filter(None, [frames.stop_token])),
        short_ids=frames.turns.profile.short_ids,
        text_open=frames.text_open,
        text_closers=tuple(dict.fromkeys(closers)),
    )


def _with_marker(layout: Layout, frames: Frames) -> Layout:
    """The shortest start of its opening that no answer would hold. With none, it is bare."""
    opening = SLOT.split(layout.open + layout.call_open)[0].rstrip()
    starts = [*words(opening)[:1], *opening.split()[:1], opening]
    others = [frames.text_open, *frames.text_closers]
    others += frames.reasoning.framings() if frames.reasoning else ()
    for start in starts:
        if is_marker(start) and not any(start in x for x in others) and opening.startswith(start):
            return layout if start == layout.first_word else replace(layout, marker=start)
    return replace(layout, bare=True)

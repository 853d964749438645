"""Requests and their generations, as the page shows them. All of it may be slow."""

import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from itertools import groupby, islice, takewhile
from operator import eq
from typing import Any

import msgspec
from msgspec.structs import asdict

from tokenlane.apis.http.long_json import LongArray, mapped
from tokenlane.apis.observability.record import RequestRecord
from tokenlane.pipeline.events import Event, Reasoning, Refusal, Text
from tokenlane.pipeline.explain import preparation
from tokenlane.pipeline.json_object import Json
from tokenlane.pipeline.model import ModelInfo
from tokenlane.pipeline.observer import GenerationLog

_WORD = re.compile(r"\w+|\s+|.")
_TOKENS_AT_ONCE = 2048
_MOST_CHARACTERS = 1 << 20  # to cut into words, which holds the GIL
_MOST_PAIRS = 25_000_000  # of words to compare. Past this, all between the equal ends has changed.


def readable(report: Json, model: ModelInfo) -> Json:
    """A preparation, with its tokens spelled out and its changes marked word by word."""
    control = {*model.vocabulary.special_ids, *model.marker_tokens.values()}
    ids = [i for i in report["token_ids"] or () if 0 <= i < model.vocab_size]

    def tokens() -> Iterator[list[Json]]:
        pairs = zip(ids, model.vocabulary.iter_pieces(ids), strict=True)
        while part := list(islice(pairs, _TOKENS_AT_ONCE)):
            yield [{"id": i, "text": text, "control": i in control} for i, text in part]

    steps = [
        step | {"changes": mapped([_marked(x) for x in step["changes"]], dict)}
        for step in report["steps"]
    ]
    return report | {"tokens": LongArray(tokens), "steps": steps}


def _marked(change: Json) -> Json:
    return change | {"diff": diff(change["before"], change["after"])}


def diff(before: Any, after: Any) -> list[tuple[str, str]]:
    """Runs of text that are `equal`, `removed` or `added`."""
    old, new = _words(before), _words(after)
    head = _equal_start(old, new)
    tail = _equal_start(old[head:][::-1], new[head:][::-1])
    gone, come = old[head : len(old) - tail], new[head : len(new) - tail]
    codes = [("replace", 0, len(gone), 0, len(come))]
    if len(gone) * len(come) <= _MOST_PAIRS:
        codes = list(SequenceMatcher(str.isspace, gone, come).get_opcodes())
    runs = [("equal", old[:head])]
    for code, i, i_end, j, j_end in codes:
        changed = [("removed", gone[i:i_end]), ("added", come[j:j_end])]
        runs += [("equal", gone[i:i_end])] if code == "equal" else changed
    runs.append(("equal", old[len(old) - tail :]))
    return [(kind, "".join(words)) for kind, words in runs if words]


def _equal_start(a: list[str], b: list[str]) -> int:
    return sum(takewhile(bool, map(eq, a, b)))


def _words(value: Any) -> list[str]:
    if value is None:
        return []
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return _WORD.findall(text) if len(text) <= _MOST_CHARACTERS else [text]


def tagged(events: Iterable[Event]) -> list[Json]:
    return [{"type": type(x).__name__, **msgspec.to_builtins(asdict(x))} for x in events]


def _joined(events: Iterable[Event]) -> list[Json]:
    whole: list[Event] = []
    for kind, run in groupby(events, type):
        if issubclass(kind, Text | Reasoning | Refusal):
            whole.append(kind("".join(getattr(event, "text", "") for event in run)))
        else:
            whole += run
    return tagged(whole)


def history(record: RequestRecord) -> Json:
    """Its generations, and what middleware made of them. The lists may still be growing."""
    generations = [_generation(log, record.started) for log in list(record.generations)]
    return {"generations": mapped(generations, dict), "reply": _joined(list(record.reply))}


def _generation(log: GenerationLog, arrival: float) -> Json:
    def since_arrival(moment: float | None) -> float | None:
        return moment and round((moment - arrival) * 1000, 1)

    raw = b"".join(log.info.vocabulary.token_bytes(token.id) for token in list(log.tokens))
    return readable(preparation(log.request), log.info) | {
        "model": log.model,
        # The grammar of a long list of tools would take seconds to write out.
        "constraint": log.request.constraint and {"param": log.request.constraint.param},
        "raw": raw.decode(errors="replace"),
        "events": _joined(list(log.events)),
        "reason": log.reason,
        "usage": log.usage,
        "milliseconds": {
            "began": since_arrival(log.started),
            "first token": since_arrival(log.first_token),
            "ended": since_arrival(log.ended),
        },
        "output_steps": [
            {"name": x.processor, "milliseconds": round(x.seconds * 1000, 3)} for x in log.timings
        ],
    }

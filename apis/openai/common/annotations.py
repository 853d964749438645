"""Citations and plugins' own data, in the shapes that OpenAI's APIs share."""

from collections.abc import Iterable, Sequence

from tokenlane.pipeline.events import Annotation, Citation, Event
from tokenlane.pipeline.json_object import Json


def annotations(events: Sequence[Event], length: int, skipped: int = 0) -> Json:
    """The fields of a choice, or of its message."""
    cited = [
        {"type": "url_citation", "url_citation": url_citation(event, length, skipped)}
        for event in events
        if isinstance(event, Citation)
    ]
    return ({"annotations": cited} if cited else {}) | plugin_data(events)


def plugin_data(events: Iterable[Event]) -> Json:
    """Apart from `annotations`, where the SDKs' types allow only citations."""
    found = [{"name": x.name, "data": x.data} for x in events if isinstance(x, Annotation)]
    return {"plugin_data": found} if found else {}


def url_citation(citation: Citation, length: int, skipped: int = 0) -> Json:
    """Within a text of that length, which begins so many characters into the answer."""
    end = length if citation.end is None else min(max(citation.end - skipped, 0), length)
    start = min(max(citation.start - skipped, 0), end)
    return {"url": citation.url, "title": citation.title, "start_index": start, "end_index": end}

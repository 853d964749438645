"""A window's tokens as timed words, and those as segments that are fit for subtitles."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from msgspec import Struct

from tokenlane.pipeline.audio.pauses import Loudness
from tokenlane.pipeline.audio.window import WindowTokens
from tokenlane.pipeline.vocabulary import Vocabulary

_UNSPACED = ("zh", "yue", "ja", "th", "lo", "my", "km", "bo")
_SENTENCE_ENDS, _CLOSERS = tuple(".!?。！？؟।"), "\"'”’»)」"
_LONGEST_GAP = 1.5  # seconds between the words of a segment
_LONGEST_SEGMENT = 8


class Word(Struct, frozen=True):
    text: str  # with the space before it, and its punctuation
    start: float
    end: float
    token_ids: list[int]
    logprobs: list[float]


class Segment(Struct, frozen=True, kw_only=True):
    """A sentence, or a part of a long one."""

    words: list[Word]  # timed from their window's start
    offset: float  # that start, in the recording
    temperature: float
    no_speech_prob: float

    @property
    def text(self) -> str:
        return text_of(self.words)

    @property
    def start(self) -> float:
        return self.offset + self.words[0].start

    @property
    def end(self) -> float:
        return self.offset + self.words[-1].end

    def tokens(self) -> list[tuple[int, float]]:
        """With their logprobs."""
        return [pair for x in self.words for pair in zip(x.token_ids, x.logprobs, strict=True)]


def text_of(pieces: Iterable[Word | Segment]) -> str:
    return "".join(piece.text for piece in pieces)


def compression_ratio(text: str) -> float:
    """Whisper's measure of how much a text repeats itself."""
    return len(text.encode()) / len(zlib.compress(text.encode()))


def words_of(
    heard: WindowTokens, vocabulary: Vocabulary, loudness: Loudness, seconds: float
) -> list[Word]:
    """In a script without spaces, each token that begins a character begins a word."""
    pieces, starts = vocabulary.pieces(heard.token_ids), list[int]()
    unspaced, begun = heard.language in _UNSPACED, 0  # where the current character began
    for index, piece in enumerate(pieces):
        splits = piece[:1].isspace() or (unspaced and piece[:1].isalpha() and not piece.isascii())
        if piece and (not starts or (splits and "".join(pieces[starts[-1] : begun]).strip())):
            starts.append(begun)
        begun = index + 1 if piece else begun
    words = []
    for first, after in pairwise([*starts, len(pieces)]):
        # Punctuation is aligned with the pause that follows the word.
        last = max(
            (i for i in range(first, after) if any(map(str.isalnum, pieces[i]))), default=first
        )
        start, end = loudness.trim(heard.times[first], heard.times[last + 1])
        text, own = "".join(pieces[first:after]), slice(first, after)
        times = min(start, seconds), min(end, seconds)
        words.append(Word(text, *times, heard.token_ids[own], heard.logprobs[own]))
    return words


def sentences(words: Sequence[Word]) -> Iterator[list[Word]]:
    """Each takes some time, since players skip a subtitle that takes none."""
    run: list[Word] = []
    for word in words:
        if run and run[0].start < run[-1].end and word.start < words[-1].end and _parts(run, word):
            yield run
            run = []
        run.append(word)
    if run:
        yield run


def _parts(run: Sequence[Word], following: Word) -> bool:
    last, seconds = run[-1], following.end - run[0].start
    return (
        last.text.rstrip(_CLOSERS).endswith(_SENTENCE_ENDS)
        or following.start - last.end > _LONGEST_GAP
        or seconds > (_LONGEST_SEGMENT / 2 if last.text.endswith(",") else _LONGEST_SEGMENT)
    )

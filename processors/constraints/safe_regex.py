"""Clients' regular expressions, compiled only if that is cheap, and matched under a time limit.

`regex` holds the GIL while it writes out each repetition that a count demands, and while it
prepares a literal for searching, which can take time by the cube of its length.
"""

import math
import re
from threading import Lock

import regex

from tokenlane.processors.constraints.budget import check_time

_MOST_SIZE = 100_000  # characters, with each count written out
_MOST_GROUPS = 2000  # Compiling takes time by their square.
_MOST_UNUSUAL = 800  # characters
_LONGEST_LITERAL = 128
_NO_EFFECT = r"(?<!\A\Z.)"
_CACHE_SIZE = 500_000
_MATCH_SECONDS = 2.0
_PIECE = re.compile(
    r"(?P<count>(?:[*+?]|\{(?=[\d,])(?P<least>\d*)(?:,\d*)?\})[?+]?)"
    r"|(?P<open>\((?:\?(?:[:=!>|]|<[=!]|P?<\w+>|[aimsu-]+:)|(?![?*])))|(?P<close>\))"
    r"|(?P<atom>\\[pPN]\{[\w =:^&.-]*\}|\\[pP]\w|\\U\w{8}|\\u\w{4}|\\x\w\w|\\\d{1,3}|\\[^gLNpP]"
    r"|\[\^?+\]?+(?:\\.|\[:\^?\w+:\]|\[(?!:)|[^\]\\[])*+\]|\{(?![\d<=]*[deis][\d<=+,:}])|[^\\[({])"
    r"|(?P<flags>\(\?[aimsu]+\))|(?P<unusual>.)",
    re.DOTALL,
)
_ANY_COUNT = re.compile(r"\{((?:[\d\s]|#.*)*)")

_lock = Lock()
_known: dict[tuple[str, int], regex.Pattern[str]] = {}
_known_size = 0


def compile_pattern(pattern: str, flags: int = 0) -> regex.Pattern[str]:
    """Raises `regex.error`, also for one that is too large."""
    global _known_size
    check_time()
    if known := _known.get((pattern, flags)):
        return known
    cheap, size = _measured(pattern)
    try:
        compiled = regex.compile(cheap, flags, cache_pattern=False)
    except regex.error as error:  # Its position may not be one in the client's text.
        cause = str(error)
        raise regex.error(cause if cheap == pattern else cause.split(" at position")[0]) from None
    except (ValueError, LookupError, OverflowError) as error:
        raise regex.error(str(error)) from None
    with _lock:
        # The library's cache counts patterns, not their size, and it notes even uncached ones.
        if (_known_size := _known_size + size + 100) > _CACHE_SIZE:
            _known_size = size
            _known.clear()
            regex.purge()
        _known[pattern, flags] = compiled
    return compiled


def search(pattern: str, text: str) -> bool:
    """Unlike `re`, this lets other threads run. Raises `TimeoutError`."""
    compiled = compile_pattern(pattern)
    return bool(compiled.search(text, timeout=min(check_time(), _MATCH_SECONDS), concurrent=True))


def _measured(pattern: str) -> tuple[str, int]:
    """The same pattern with its long literals broken up, and its size once compiled."""
    _check_size(len(pattern))
    pieces, sizes, last, atoms, groups = [], [0], 0, 0, 0  # a size for each open group
    for piece in _PIECE.finditer(pattern):
        match piece.lastgroup:
            case "unusual":
                return pattern, _size_at_worst(pattern)
            case "count":
                times = _number(piece["least"] or "") or piece[0][0] == "+"
                sizes[-1] += last * times
                last *= times + 1
            case "open":
                sizes.append(1)
                groups += 1
            case "close" if len(sizes) > 1:
                last = sizes.pop()
                sizes[-1] += last
            case "atom":
                last, atoms = 1, atoms + 1
                sizes[-1] += 1
                if not atoms % _LONGEST_LITERAL:
                    pieces.append(_NO_EFFECT)
        _check_size(sizes[-1])
        pieces.append(piece[0])
    if groups > _MOST_GROUPS:
        raise regex.error(f"it has more than the limit of {_MOST_GROUPS} groups")
    return "".join(pieces), max(sizes[0], len(pattern))


def _size_at_worst(pattern: str) -> int:
    """With comments, verbose mode and the like, any count may apply to all of it."""
    if len(pattern) > _MOST_UNUSUAL:
        raise regex.error(
            f"it is unbalanced or in a rare syntax, and longer than {_MOST_UNUSUAL} characters"
        )
    counts = (_number(re.sub(r"\s|#.*", "", each)) for each in _ANY_COUNT.findall(pattern))
    doublings = min(pattern.count("+"), pattern.count("(") + 1)
    size = len(pattern) * math.prod(count + 1 for count in counts) << doublings
    _check_size(size // 10)  # It is seldom near the truth.
    return min(size, _MOST_SIZE)


def _number(digits: str) -> int:
    return int(digits.lstrip("0")[:12] or 0)


def _check_size(size: int) -> None:
    if size > _MOST_SIZE:
        raise regex.error(
            f"it is over the limit of {_MOST_SIZE} characters, with its counts written out"
        )

"""A named key's limits on requests and tokens a minute."""

import math
import time
from collections.abc import Callable
from threading import Lock

from tokenlane.apis.http.dialect import HeaderList
from tokenlane.apis.http.settings import KeyLimits
from tokenlane.pipeline.errors import RequestError

RATE_HEADERS = [
    b"x-ratelimit-%b-%b" % (what, unit)
    for unit in (b"requests", b"tokens")
    for what in (b"limit", b"remaining", b"reset")
]


class TooManyRequests(RequestError):
    """A 429, with the time after which another try may pass."""

    def __init__(self, message: str, code: str, seconds: float = 1) -> None:
        super().__init__(message, code=code, status=429)
        self.seconds = max(math.ceil(seconds), 1)


class Quota:
    """Token buckets that hold a minute's worth and refill evenly. Any thread may use it.

    What a request will generate is not known in advance, so it may leave the key in debt.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._at, self._lock = clock, clock(), Lock()
        self._limits: dict[str, int] = {}  # by unit
        self._used = {"requests": 0.0, "tokens": 0.0}

    def configure(self, limits: KeyLimits) -> None:
        """What has been used still counts."""
        given = {"requests": limits.requests_per_minute, "tokens": limits.tokens_per_minute}
        with self._lock:
            self._refill()
            self._limits = {unit: most for unit, most in given.items() if most}

    def take_request(self) -> None:
        """Or raises `TooManyRequests`, and takes nothing."""
        with self._lock:
            self._check(*self._limits)
            self._used["requests"] += "requests" in self._limits

    def take_tokens(self, count: int, *, check: bool = False) -> None:
        if "tokens" in self._limits:
            with self._lock:
                self._check("tokens") if check else self._refill()
                self._used["tokens"] += count

    def headers(self) -> HeaderList:
        """OpenAI's. A reset is the time until the bucket is full again."""
        found = []
        with self._lock:
            self._refill()
            for unit, most in self._limits.items():
                used = self._used[unit]
                values = (most, max(int(most - used), 0), _duration(used * 60 / most))
                names = (name for name in RATE_HEADERS if name.endswith(unit.encode()))
                found += [(name, str(x).encode()) for name, x in zip(names, values, strict=True)]
        return found

    def _refill(self) -> None:
        before, self._at = self._at, self._clock()
        for unit, used in self._used.items():
            most = self._limits.get(unit)
            self._used[unit] = max(used - (self._at - before) * most / 60, 0) if most else 0

    def _check(self, *units: str) -> None:
        self._refill()
        waits = {
            unit: (self._used[unit] + 1 - most) * 60 / most
            for unit, most in self._limits.items()
            if unit in units
        }
        if waits and (seconds := max(waits.values())) > 0:
            unit = max(waits, key=waits.__getitem__)
            message = (
                f"Rate limit reached for this API key: {self._limits[unit]} {unit} a minute "
                f"(`{unit}_per_minute`). Please try again in {seconds:.3f}s."  # Codex reads this.
            )
            raise TooManyRequests(message, "rate_limit_exceeded", seconds)


def _duration(seconds: float) -> str:
    minutes, milliseconds = divmod(math.ceil(seconds * 1000), 60_000)
    return f"{minutes}m" * bool(minutes) + f"{milliseconds / 1000:g}s"

"""Decodes a sound file piece by piece, so that a long one is never all in memory."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain, groupby, takewhile
from threading import Lock
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokenlane.pipeline.audio.window import SAMPLE_RATE
from tokenlane.pipeline.errors import RequestError

if TYPE_CHECKING:
    import av

Samples = NDArray[np.float32]  # mono, at `SAMPLE_RATE`

PADDING_SECONDS = 0.25  # Encoders add some, which does not count against a limit.

# Only containers that hold their own data. A playlist could name other files, or URLs.
_CONTAINERS = "wav,w64,mp3,flac,ogg,mov,matroska,aac,aiff,caf,amr,mpeg"
_NAMES = "WAV, MP3, FLAC, OGG, M4A, MP4 or WebM"
_RATES = range(1000, 768_001)  # Beyond these, resampling a few bytes could take gigabytes.
_SHORTEST_PACKET = 0.001  # Counting none as shorter also bounds their number.
_MOST_CHANNELS = 64  # that FFmpeg resamples
_MOST_BAD_PACKETS = 16  # as at the ends of a file that was cut, or where two were joined


class Recording:
    """Its methods block, and refuse a bad file by `param`. The file stays the caller's to close.

    `limit` names the setting behind `most_seconds`.
    """

    def __init__(self, file: IO[bytes], param: str, most_seconds: float, limit: str) -> None:
        self._file, self.param, self._most_seconds, self._limit = file, param, most_seconds, limit
        self._pieces, self._lock, self._closed = self._decode(), Lock(), False
        self._held: Samples = np.empty(0, np.float32)
        self._decoded = self._position = 0  # in samples

    @property
    def seconds(self) -> float:
        """That it has advanced by."""
        return self._position / SAMPLE_RATE

    def measure(self) -> float:
        """Its seconds, from its packets and without decoding them. Headers are often wrong."""
        seconds = tick = 0.0
        with self._packets() as packets:
            for packet in packets:
                tick = tick or float(packet.time_base or 0)
                seconds += max((packet.duration or 0) * tick, _SHORTEST_PACKET)
                self._check_length(seconds)
        return seconds

    def peek(self, count: int) -> Samples:
        """The next samples. Fewer are left only at the end."""
        with self._lock:
            pieces, held = [self._held], len(self._held)
            while held < count and (piece := next(self._pieces, None)) is not None:
                pieces.append(piece)
                held += len(piece)
            self._held = np.concatenate(pieces)
            return self._held[:count]

    def advance(self, count: int) -> None:
        """Past samples that `peek` has given."""
        self._held, self._position = self._held[count:], self._position + count

    def close(self) -> None:
        """Does not block. A thread that is still reading gives up at its next packet."""
        self._closed = True
        if self._lock.acquire(blocking=False):
            self._pieces.close()
            self._lock.release()

    @contextmanager
    def _packets(self) -> Iterator[Iterator["av.Packet[Any]"]]:
        import av  # It takes time and memory that most servers can do without.

        if not self._file.seek(0, 2):
            raise self._refusal("it is empty")
        self._file.seek(0)
        options = {
            "format_whitelist": _CONTAINERS,
            "protocol_whitelist": "none",
            "codec_whitelist": _audio_decoders(),  # or probing would decode a video's frames
        }
        try:
            container = av.open(self._file, "r", options=options, metadata_errors="ignore")
        except (av.FFmpegError, OSError, ValueError):
            raise self._refusal(f"it is damaged, or is no sound file such as {_NAMES}") from None
        with container:
            if (stream := container.streams.best("audio")) is None:
                raise self._refusal("it has no audio track that can be decoded")
            try:
                yield takewhile(lambda _: not self._closed, container.demux(stream))
            except (av.FFmpegError, OSError, ValueError, IndexError):
                raise self._damaged() from None

    def _decode(self) -> Generator[Samples, None, None]:
        import av

        with self._packets() as packets:
            # Joined files may change their rate or their channels midway.
            for (rate, channels, *_), frames in groupby(self._frames(packets), _shape):
                if channels > _MOST_CHANNELS:
                    raise self._refusal(f"it has over {_MOST_CHANNELS} channels")
                if rate not in _RATES:
                    raise self._refusal(f"its sample rate, {rate} Hz, is not from 1 to 768 kHz")
                resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=SAMPLE_RATE)
                downmix = _Downmix(channels)
                for frame in chain(frames, [None]):
                    for resampled in resampler.resample(frame):
                        self._decoded += resampled.samples
                        self._check_length(self._decoded / SAMPLE_RATE)
                        yield downmix(resampled)
        if not self._decoded:
            raise self._refusal("it holds no sound, or is damaged")

    def _frames(self, packets: Iterator["av.Packet[Any]"]) -> Iterator["av.AudioFrame"]:
        import av

        bad = 0
        for packet in packets:
            try:
                yield from packet.decode()
            except av.FFmpegError:
                if (bad := bad + 1) > _MOST_BAD_PACKETS:
                    raise self._damaged() from None

    def _check_length(self, seconds: float) -> None:
        if seconds > self._most_seconds + PADDING_SECONDS:
            message = (
                f"`{self.param}` is over the limit of {self._most_seconds:g} seconds "
                f"(`{self._limit}`)."
            )
            raise RequestError(message, param=self.param, code="limit_exceeded")

    def _damaged(self) -> RequestError:
        return self._refusal("its audio is damaged")

    def _refusal(self, cause: str) -> RequestError:
        message = f"Invalid `{self.param}`: {cause}."
        return RequestError(message, param=self.param, code="invalid_audio")


def _shape(frame: "av.AudioFrame") -> tuple[int, int, str, str]:
    return frame.rate, frame.layout.nb_channels, frame.layout.name, frame.format.name


class _Downmix:
    """The channels' mean. FFmpeg's own downmix drops some, and needs to know their places."""

    def __init__(self, channels: int) -> None:
        self._energies, self._mean_energy = np.zeros(channels), 0.0

    def __call__(self, frame: "av.AudioFrame") -> Samples:
        channels = np.nan_to_num(frame.to_ndarray().reshape(frame.samples, -1)).clip(-1, 1)
        mean: Samples = channels.mean(1, np.float32)
        self._energies += np.square(channels).sum(0)
        self._mean_energy += float(np.square(mean).sum())
        # Channels of opposite polarity cancel, and many silent ones drown one that is not.
        lost = self._mean_energy < self._energies.max() / 25
        return channels[:, self._energies.argmax()] if lost else mean


@cache
def _audio_decoders() -> str:
    import av

    names = []
    for name in av.codecs_available:
        with suppress(ValueError):  # It only encodes.
            names += [name] if av.Codec(name, "r").type == "audio" else []
    return ",".join(names)

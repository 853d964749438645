"""Decoding sound files."""

import io
import wave

import numpy as np
import pytest

from support.sounds import beeps, silence, sound_file
from tokenlane import RequestError
from tokenlane.pipeline.audio.recording import Recording
from tokenlane.pipeline.audio.window import SAMPLE_RATE

SOUND = beeps(1)


def opened(data, most=60):
    return Recording(io.BytesIO(data), "file", most, "most")


def decoded(data):
    return opened(data).peek(60 * SAMPLE_RATE)


def wav(channels, rate=SAMPLE_RATE):
    """With no word on where its channels stand."""
    with wave.open(written := io.BytesIO(), "wb") as file:
        file.setparams((len(channels), 2, rate, 0, "NONE", ""))
        file.writeframes((np.stack(channels, 1) * 32767).astype("<i2").tobytes())
    return written.getvalue()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (("wav", "pcm_u8", 8000), {}),
        (("wav", "pcm_mulaw", 8000), {}),
        (("wav", "pcm_s24le", 96000, "stereo"), {}),
        (("wav", "pcm_f32le", 44100, "5.1"), {}),
        (("mp3", "libmp3lame", 44100, "stereo"), {}),
        (("flac", "flac", 48000, "7.1"), {}),
        (("ogg", "vorbis", 44100, "stereo"), {}),
        (("ogg", "libopus", 48000), {}),
        (("ipod", "aac", 44100), {}),
        # As browsers record them, with no length in the header.
        (("mp4", "aac", 48000), {"movflags": "frag_keyframe+empty_moov"}),
        (("webm", "libopus", 48000), {"live": "1"}),
    ],
    ids=str,
)
def test_every_kind_of_file_gives_the_same_sound(kind, options):
    recording = opened(sound_file(SOUND, *kind, **options))
    assert recording.measure() == pytest.approx(1, abs=0.1)
    samples = recording.peek(2 * SAMPLE_RATE)
    assert len(samples) / SAMPLE_RATE == pytest.approx(1, abs=0.1)
    assert np.abs(np.fft.rfft(samples, SAMPLE_RATE)).argmax() == 440
    assert samples[1000:9000].std() > 0.1 > 10 * samples[11000:].std()


@pytest.mark.parametrize("channels", [[SOUND, -SOUND], [0 * SOUND] * 8 + [SOUND]])
def test_the_downmix_loses_no_channel(channels):
    assert np.allclose(decoded(wav(channels)), SOUND, atol=1e-4)


def test_joined_files_may_differ_and_a_cut_one_gives_what_it_has():
    first, second = (sound_file(SOUND, "mp3", "libmp3lame", rate) for rate in (44100, 22050))
    assert len(decoded(first + second)) / SAMPLE_RATE == pytest.approx(2, abs=0.2)
    assert np.allclose(decoded(wav([SOUND])[: 44 + 8001]), SOUND[:4000], atol=1e-4)


def test_samples_that_are_no_numbers_do_not_spread():
    spoiled = np.concatenate([SOUND, [np.nan, np.inf], SOUND])
    assert np.abs(decoded(sound_file(spoiled, "wav", "pcm_f32le"))).max() <= 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"Dear reader, " * 50, "is no sound file"),
        (wav([SOUND[:0]]), "holds no sound"),
        (wav([SOUND[:10]], rate=1), "sample rate"),
        (wav([SOUND[:10]] * 65), "over 64 channels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        decoded(data)
    assert (refusal.value.param, refusal.value.status) == ("file", 400)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(wav([SOUND]))
    stream = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n#EXT-X-ENDLIST\n"
    for playlist in ("ffconcat version 1.0\nfile other.wav\n", stream):
        with pytest.raises(RequestError, match="is no sound file"):
            decoded(playlist.encode())


def test_the_limit_holds_in_measuring_and_in_decoding():
    data = sound_file(silence(5), "mp3", "libmp3lame")
    assert opened(data, most=5).measure() == pytest.approx(5, abs=0.2)
    assert len(opened(data, most=5).peek(6 * SAMPLE_RATE)) == 5 * SAMPLE_RATE
    for read in (Recording.measure, lambda recording: recording.peek(6 * SAMPLE_RATE)):
        with pytest.raises(RequestError, match=r"limit of 4 seconds \(`most`\)"):
            read(opened(data, most=4))

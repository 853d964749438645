"""Speech from espeak-ng, sound files of any kind, and a speech model with no weights."""

import asyncio
import io
import re
import shutil
import subprocess
from functools import cache

import av
import numpy as np

from support.servers import missing
from support.steered import SteeredExecutor
from tokenlane.pipeline.audio.hints import prompt_ids
from tokenlane.pipeline.audio.window import SAMPLE_RATE, WindowExecutor, WindowTokens

WHISPER = "openai/whisper-tiny"
LISTENER = {"kind": "support.sounds:ScriptedListener"}


@cache
def speech(text, voice="en-us"):
    if not shutil.which("espeak-ng"):
        missing("espeak-ng")
    command = ["espeak-ng", "-v", voice, "--stdout", text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
    with av.open(io.BytesIO(wav)) as file:
        frames = [x for frame in [*file.decode(audio=0), None] for x in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def silence(seconds):
    return np.zeros(round(seconds * SAMPLE_RATE), np.float32)


def beeps(seconds):
    """Loud for the first 0.6 of each second."""
    times = np.arange(round(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    return (0.5 * np.sin(2 * np.pi * 440 * times) * (times % 1 < 0.6)).astype(np.float32)


def sound_file(samples, kind="wav", codec="pcm_s16le", rate=SAMPLE_RATE, layout="mono", **options):
    written = io.BytesIO()
    with av.open(written, "w", kind, options=options) as file:
        stream = file.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "flt", "mono")
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return written.getvalue()


def words_in(text):
    return re.findall(r"[\w']+", text.lower())


class ScriptedListener(SteeredExecutor, WindowExecutor):
    """Hears `reply` in each window, spread evenly over it. With `hang`, it never answers."""

    def reset(self):
        super().reset()
        self.hang, self.reply = self.options.hang, self.options.reply

    async def start(self):
        self.loop = asyncio.get_running_loop()

    async def transcribe(self, window):
        self.requests.append(window)
        if self.hang:
            try:
                await asyncio.Event().wait()
            finally:
                self.aborts += 1
        text = self.earlier_scripts.pop(0) if self.earlier_scripts else self.reply
        ids = list(prompt_ids(self.model, text))
        return WindowTokens(
            token_ids=ids,
            logprobs=[-0.5] * len(ids),
            times=np.linspace(0, window.seconds, len(ids) + 1).tolist(),
            complete=True,
            language=(window.languages or ["en"])[0],
            no_speech_prob=0.0,
            prompt_tokens=4,
        )

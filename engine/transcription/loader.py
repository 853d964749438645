"""Builds the engine for a Whisper checkpoint."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.local.messages import Load, Ready
from tokenlane.engine.transcription.decoding import ControlTokens, WindowDecoder
from tokenlane.engine.transcription.engine import TranscriptionEngine
from tokenlane.engine.transcription.whisper import Whisper
from tokenlane.engine.vision.preprocessing import read_json
from tokenlane.engine.weights.checkpoint import fetch_weights, load_pretrained
from tokenlane.engine.weights.memory import check_memory_in_fp32
from tokenlane.engine.worker.loader import choose_device, choose_dtype
from tokenlane.pipeline.errors import ConfigError

_MOST_WINDOWS = 8  # In fp32, each holds 0.7 GB of the largest model's keys and values.


@torch.inference_mode()
def load_transcription_engine(load: Load) -> tuple[TranscriptionEngine, Ready]:
    if load.options.weights != "exact":
        raise ConfigError(f"`weights: {load.options.weights}` is only for models that generate")
    folder, device = Path(load.folder), choose_device(load.options)
    config, on_gpu = transformers.AutoConfig.from_pretrained(folder), device.type == "cuda"
    files = fetch_weights(load.source, folder, config)
    if not on_gpu:
        check_memory_in_fp32(files)
    dtype = choose_dtype(load.options, config, on_gpu=on_gpu)
    model = load_pretrained(transformers.WhisperForConditionalGeneration, folder, dtype)
    # Older checkpoints have these settings in their config.
    settings = read_json(folder / "config.json") | read_json(folder / "generation_config.json")
    whisper = Whisper(
        model.to(device).eval(),
        transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins),
        _aligning_heads(config, settings.get("alignment_heads") or ()),
    )
    engine = TranscriptionEngine(
        WindowDecoder(whisper, _control_tokens(load, config, settings)),
        min(load.options.max_sequences, _MOST_WINDOWS),
        Gpu(device).synchronize if on_gpu else lambda: None,
    )
    return engine, Ready(load.context_length, [f"runs on transformers' Whisper layers ({device})"])


def _aligning_heads(config: Any, listed: Sequence[Sequence[int]]) -> dict[int, list[int]]:
    """With no list that fits, as in a distilled model that kept its teacher's: the upper half."""
    layers, heads = config.decoder_layers, config.decoder_attention_heads
    if not listed or any(layer >= layers or head >= heads for layer, head in listed):
        return {layer: list(range(heads)) for layer in range(layers // 2, layers)}
    return {layer: [head for own, head in listed if own == layer] for layer, _ in listed}


def _control_tokens(load: Load, config: Any, settings: dict[str, Any]) -> ControlTokens:
    def named(name: str) -> int:
        if (token := load.control_tokens.get(f"<|{name}|>")) is None:
            raise ConfigError(f"its tokenizer lacks Whisper's `<|{name}|>`")
        return token

    end = named("endoftext")
    suppressed = [*(settings.get("suppress_tokens") or ()), *range(end + 1, config.vocab_size)]
    return ControlTokens(
        end=end,
        start=named("startoftranscript"),
        previous=named("startofprev"),
        transcribe=named("transcribe"),
        translate=named("translate"),
        no_speech=named("notimestamps") - 1,  # Its name varies.
        no_timestamps=named("notimestamps"),
        languages={code: named(code) for code in load.languages},
        never=torch.tensor(suppressed),
        never_first=torch.tensor(settings.get("begin_suppress_tokens") or (), dtype=torch.long),
    )

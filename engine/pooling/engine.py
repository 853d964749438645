"""The loop for embedding and reranking: one tenant's inputs run in batches of like length."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional
from transformers import AutoConfig

from tokenlane.engine.backends.cuda.device import Gpu
from tokenlane.engine.fair_queue import FairQueue, Lane
from tokenlane.engine.local.messages import Abort, Encode, Load, Outputs, Ready
from tokenlane.engine.pooling.heads import (
    ClassifierHead,
    CrossEncoderHead,
    Head,
    PooledScoreHead,
    SentenceHead,
    TextAndImageHead,
)
from tokenlane.engine.pooling.modules import fetch_module_weights
from tokenlane.engine.weights.checkpoint import fetch_weights, weight_files
from tokenlane.engine.weights.memory import check_memory_in_fp32
from tokenlane.engine.weights.sentence_files import read_sentence_files
from tokenlane.engine.worker.loader import choose_device, choose_dtype
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.executor import Statistics

logger = logging.getLogger(__name__)

_BATCH_TOKENS = 4096
_BATCH_ITEMS = 128
_CANDIDATES = 4096  # among which a batch is sought
_IMAGE_TOKENS = 256  # what an image counts as


class PoolingEngine:
    """An input that the model fails on fails alone."""

    def __init__(self, head: Head, check_device: Callable[[], None] = lambda: None) -> None:
        """`check_device` raises if the device is lost, which ends the worker."""
        self._head, self._check_device = head, check_device
        self._waiting: dict[int, Encode] = {}
        self._queue = FairQueue[Encode]()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def take_statistics(self) -> Statistics:
        return Statistics(waiting=len(self._waiting))

    def handle(self, message: object) -> None:
        if isinstance(message, Encode):
            self._waiting[message.id] = message
            self._queue.add(message)
        elif isinstance(message, Abort) and message.id in self._waiting:
            self._queue.remove(self._waiting.pop(message.id))

    @torch.inference_mode()
    def step(self) -> Outputs:
        outputs = Outputs()
        if lane := min(self._queue.lanes, key=Lane.turn, default=None):
            batch = self._next_batch(lane.waiting[:_CANDIDATES])
            lane.charge(sum(map(_length, batch)))
            for item in batch:
                self._queue.remove(self._waiting.pop(item.id))
            self._run(batch, outputs)
        return outputs

    def _next_batch(self, waiting: list[Encode]) -> list[Encode]:
        """The first, so that none starves, and those nearest to it in length."""
        first = _length(waiting[0])
        batch: list[Encode] = []
        longest = tokens = 0
        for item in sorted(waiting, key=lambda item: abs(_length(item) - first))[:_BATCH_ITEMS]:
            longest, tokens = max(longest, _length(item)), tokens + _length(item)
            padded = longest * (len(batch) + 1)
            if batch and (padded > _BATCH_TOKENS or padded > 1.15 * tokens + 64):
                break
            batch.append(item)
        return batch

    def _run(self, batch: list[Encode], outputs: Outputs) -> None:
        try:
            vectors = self._head(batch)[:, : self._head.width].cpu()
        except Exception as error:
            self._check_device()  # Lack of memory passes, but a fault in a kernel does not.
            if len(batch) == 1:
                logger.error("An input failed", exc_info=error)
                outputs.failures.append((batch[0].id, f"the model raised {type(error).__name__}"))
            for item in batch if len(batch) > 1 else ():
                self._run([item], outputs)
            return
        for item, vector in zip(batch, vectors, strict=True):
            if item.dimensions:
                vector = vector[: item.dimensions]
                vector = functional.normalize(vector, dim=0) if self._head.normalizes else vector
            outputs.vectors.append((item.id, vector.numpy().tobytes()))


def _length(item: Encode) -> int:
    return len(item.token_ids) + _IMAGE_TOKENS * bool(item.image)


@torch.inference_mode()
def load_pooling_engine(load: Load) -> tuple[PoolingEngine, Ready]:
    if load.options.weights == "random":
        raise ConfigError("`weights: random` is only for models that generate")
    folder, device = Path(load.folder), choose_device(load.options)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=load.trust_remote_code)
    fetch_weights(load.source, folder, config)
    files = read_sentence_files(folder, load.task)
    fetch_module_weights(load.source, folder, files.modules)
    kind: Callable[..., Head] = SentenceHead
    if load.task == "rerank":
        kind = PooledScoreHead if files.modules else CrossEncoderHead
    elif load.task == "classify":
        kind = ClassifierHead
    elif config.model_type in ("clip", "siglip"):
        kind = TextAndImageHead
    on_gpu = device.type == "cuda"
    if not on_gpu:
        check_memory_in_fp32(weight_files(folder))
    dtype = choose_dtype(load.options, config, on_gpu=on_gpu)
    head = kind(folder, config, files, dtype, device, trust_remote_code=load.trust_remote_code)
    head.width = files.truncate_dim
    width = head([Encode(0, [1, 1])])[:, : head.width].shape[1]
    engine = PoolingEngine(head, Gpu(device).synchronize) if on_gpu else PoolingEngine(head)
    notes = [f"runs on transformers ({device})"]
    if load.options.weights != "exact":
        notes.append(f"`weights: {load.options.weights}` is ignored, as it does not generate")
    return engine, Ready(load.context_length, notes, width)

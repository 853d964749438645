"""Reading models again for a reload, without holding up the streams."""

import multiprocessing
import signal
from collections.abc import Collection, Hashable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.models import BPE

from tokenlane.deployment import Deployment
from tokenlane.pipeline.model import ModelInfo
from tokenlane.wiring import read_models

Tokenizers = Mapping[Hashable, Tokenizer]  # by all that each was made from

_NO_PART_OF_A_TOKENIZER = (".safetensors", ".bin", ".jinja")


def tokenizers_of(infos: Iterable[ModelInfo]) -> Tokenizers:
    return {_origin(info): info.tokenizer for info in infos}


def reread_models(deployment: Deployment, file: Path | None, known: Tokenizers) -> list[ModelInfo]:
    """In another process: importing transformers would take seconds, and leave torch behind.

    An unchanged tokenizer is kept, since loading a large one holds the GIL for a second.
    """
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(
        1, spawning, signal.signal, (signal.SIGINT, signal.SIG_DFL)
    ) as process:
        found = process.submit(_read, deployment, file, set(known)).result()
    return [replace(x, tokenizer=known.get(origin, x.tokenizer)) for origin, x in found]


def _read(
    deployment: Deployment, file: Path | None, known: Collection[Hashable]
) -> list[tuple[Hashable, ModelInfo]]:
    found = ((_origin(info), info) for info in read_models(deployment, file))
    empty = Tokenizer(BPE())
    return [(key, replace(x, tokenizer=empty) if key in known else x) for key, x in found]


def _origin(info: ModelInfo) -> Hashable:
    files = (x for x in info.folder.iterdir() if x.suffix not in _NO_PART_OF_A_TOKENIZER)
    stamps = {(x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in files if x.is_file()}
    added = info.tokenizer.get_added_tokens_decoder()  # A named template may add some.
    made_from = stamps | {token.content for token in added.values()}
    return info.folder.resolve(), info.task, info.trust_remote_code, frozenset(made_from)

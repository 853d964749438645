"""Working through a large matrix a few rows at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")

_PIECE_WEIGHTS = 1 << 20  # which bounds the memory that loading takes


def map_pieces(work: Callable[[slice], T], shape: tuple[int, ...], multiple: int = 1) -> list[T]:
    """Gives each thread whole pieces, of a `multiple` of rows.

    torch's own threads would meet after each small operation: minutes, on a busy machine.
    """
    rows, width = shape
    step = max(_PIECE_WEIGHTS // width // multiple, 1) * multiple
    pieces = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        if len(pieces) == 1:
            return [work(pieces[0])]
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(torch.inference_mode()(work), pieces))
    finally:
        torch.set_num_threads(threads)

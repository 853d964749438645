"""The weight source for GGUF files."""

import math
from pathlib import Path
from typing import Any

import gguf
import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from tokenlane.engine.weights.gguf import GGUF_INDEX
from tokenlane.engine.weights.gguf.blocks import AS_4_BITS, PACKED
from tokenlane.engine.weights.gguf.header import TensorPlace
from tokenlane.engine.weights.gguf.rewrites import column_order, original_values, row_order
from tokenlane.engine.weights.pieces import map_pieces
from tokenlane.engine.weights.quantized import Matrix, Quantized, QuantizedMatrix, check_finite
from tokenlane.engine.weights.rows import take_rows
from tokenlane.engine.weights.source import FileSource
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.sizes import format_size

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_READERS = PACKED | AS_4_BITS


class GgufSource(FileSource):
    """Undoes what llama.cpp's converter has rearranged. Types with no layout here become fp16."""

    needs_fast_path = "a GGUF model"

    def __init__(self, folder: Path, config: Any, device: torch.device) -> None:
        index = (folder / GGUF_INDEX).read_bytes()
        self._places = msgspec.json.decode(index, type=dict[str, TensorPlace])
        self.expect(self._places)
        self._config, self._device = config, device
        self.size = sum(map(_loaded_bytes, self._places.values()))
        kinds = {place.kind for place in self._places.values()} - _PLAIN.keys()
        self.quantized = not kinds.isdisjoint(_READERS)
        fates = {
            "stay packed": kinds & PACKED.keys(),
            "are converted to 4-bit codes with the same values": kinds & AS_4_BITS.keys(),
            f"are converted to fp16, {format_size(self.size)} in all": kinds - _READERS.keys(),
        }
        self.notes = [
            f"its {', '.join(sorted(some))} tensors {fate}" for fate, some in fates.items() if some
        ]

    def read(self, name: str) -> torch.Tensor:
        self.count_as_read(name)
        tensor = original_values(name, _load(name, self._places[name]), self._config)
        if (rows := row_order(name, len(tensor), self._config)) is not None:
            tensor = tensor[rows]
        if (columns := column_order(name, self._config)) is not None:
            tensor = tensor[:, columns.argsort()]
        return tensor.to(self._device)

    def read_matrix(self, name: str) -> Matrix:
        place = self._places.get(name)
        if place is None or place.kind not in _READERS:
            return self.read(name)
        self.count_as_read(name)
        _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[place.kind]]

        def read(rows: slice) -> Quantized:
            stored = torch.from_numpy(_read_rows(place, rows.start, rows.stop))
            return check_finite(name, _READERS[place.kind](stored.unflatten(1, (-1, block_bytes))))

        shape = math.prod(place.shape[:-1]), place.shape[-1]
        matrix = QuantizedMatrix(shape, read, column_order(name, self._config))
        order = row_order(name, shape[0], self._config)
        return matrix if order is None else take_rows(matrix, order)


def _row_bytes(place: TensorPlace) -> int:
    return gguf.quant_shape_to_byte_shape(place.shape, gguf.GGMLQuantizationType[place.kind])[-1]


def _loaded_bytes(place: TensorPlace) -> int:
    kept = place.kind in _PLAIN or place.kind in _READERS
    return math.prod(place.shape[:-1]) * (_row_bytes(place) if kept else 2 * place.shape[-1])


def _read_rows(place: TensorPlace, start: int, end: int) -> NDArray[np.uint8]:
    size = _row_bytes(place)
    stored = np.fromfile(
        place.file, np.uint8, (end - start) * size, offset=place.offset + start * size
    )
    return stored.reshape(-1, size)


def _load(name: str, place: TensorPlace) -> torch.Tensor:
    rows = math.prod(place.shape[:-1])
    if place.kind in _PLAIN:
        return (
            torch.from_numpy(_read_rows(place, 0, rows)).view(_PLAIN[place.kind]).view(place.shape)
        )
    values = torch.empty(rows, place.shape[-1], dtype=torch.half)

    def convert(some: slice) -> None:
        stored = _read_rows(place, some.start, some.stop)
        try:
            unpacked = gguf.dequantize(stored, gguf.GGMLQuantizationType[place.kind])
        except NotImplementedError:
            raise ConfigError(f"`{name}` has the type {place.kind}, which cannot be read") from None
        values[some] = torch.from_numpy(unpacked)
        if not values[some].isfinite().all():
            raise ConfigError(f"`{name}` is damaged: its values are not all finite in fp16")

    map_pieces(convert, values.shape)
    return values.view(place.shape)

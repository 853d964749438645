"""Finds a model's tensors in a source. Files differ in how they fuse them, and store experts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokenlane.engine.weights.quantized import Matrix
from tokenlane.engine.weights.rows import concatenate, kind_of, take_rows
from tokenlane.engine.weights.source import WeightSource


class Stored(NamedTuple):
    """A place where a tensor may lie."""

    name: str
    rows: Tensor | None = None  # if it is only a part. With experts, it is that part of each.
    transposed: bool = False  # unless it is quantized


# Where to look for a layer's tensor when the source lacks its own name.
StoredAs = Mapping[str, Sequence[Stored]]


class UnevenExperts(Exception):
    """A layer's experts are quantized in different ways, so that no one matrix holds them."""


def parts_of(fused: str, widths: Mapping[str, int], rounds: int = 1) -> dict[str, list[Stored]]:
    """For a matrix in which these parts take turns, each with so many rows."""
    rows = torch.arange(rounds * sum(widths.values())).view(rounds, -1).split([*widths.values()], 1)
    return {name: [Stored(fused, own.flatten())] for name, own in zip(widths, rows, strict=True)}


def either(*ways: StoredAs) -> dict[str, list[Stored]]:
    names = {name for way in ways for name in way}
    return {name: [place for way in ways for place in way.get(name, ())] for name in names}


class TensorLookup:
    """Names are relative to a layer's, which may be any module's, and lack `.weight`."""

    def __init__(self, source: WeightSource, stored_as: StoredAs) -> None:
        self._source, self._stored_as = source, stored_as

    def places(self, layer: str, name: str) -> Iterator[Stored]:
        for place in (Stored(name), *self._stored_as.get(name, ())):
            yield place._replace(name=f"{layer}.{place.name}" if layer else place.name)

    def vector(self, layer: str, name: str) -> Tensor:
        names = [x for place in self.places(layer, name) for x in _spellings(place.name)]
        return self._source.read(self._first(names) or names[0])

    def bias(self, name: str) -> Tensor | None:
        found = self._first([f"{name}.bias", f"{name}_bias"])
        return self._source.read(found) if found else None

    def linear(self, layer: str, name: str, experts: int = 1) -> tuple[Matrix, Tensor | None]:
        """Its weight and its bias. One expert's outputs follow another's."""
        for place in self.places(layer, name):
            if found := self._read_whole(place) or self._read_each(place.name, experts):
                break
        else:
            found = (
                self._source.read_matrix(f"{place.name}.weight"),
                None,
            )  # It says what is lacking.
        weight, bias = found
        if place.rows is None:
            return weight, bias
        rows = (
            torch.arange(experts)[:, None] * (weight.shape[0] // experts) + place.rows
        ).flatten()
        return take_rows(weight, rows), None if bias is None else bias[rows]

    def _read_whole(self, place: Stored) -> tuple[Matrix, Tensor | None] | None:
        if not (name := self._first(_spellings(place.name))):
            return None
        weight, bias = self._source.read_matrix(name), self.bias(place.name)
        if isinstance(weight, Tensor):
            weight = (weight.mT if place.transposed else weight).flatten(0, -2)
        return weight, None if bias is None else bias.flatten()

    def _read_each(self, name: str, experts: int) -> tuple[Matrix, None] | None:
        module, _, projection = name.rpartition(".")
        names = [f"{module}.{expert}.{projection}.weight" for expert in range(experts)]
        if names[0] not in self._source.names:
            return None
        weights = list(map(self._source.read_matrix, names))
        if len(set(map(kind_of, weights))) > 1:
            raise UnevenExperts(f"the experts of `{module}` are quantized in different ways")
        return concatenate(weights), None

    def _first(self, names: Sequence[str]) -> str | None:
        return next((name for name in names if name in self._source.names), None)


def _spellings(name: str) -> list[str]:
    return [f"{name}.weight", name]

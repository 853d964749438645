"""What all sublayers do alike: their norms, their output and the residual."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from tokenlane.engine.backends.base import Operations
from tokenlane.engine.models.cache_spec import Capacity, FixedState, KeysAndValues
from tokenlane.engine.models.description import Rescale, Sublayer
from tokenlane.engine.models.sublayers.workspace import Workspace


class Part(ABC):
    """Of a layer. After the last `begin` that mixes tokens, only rows that need logits go on."""

    mixed: Tensor | None = None  # If `begin` mixes tokens: all that it leaves for `end`.
    cache_use: KeysAndValues | FixedState | None = None
    states: Sequence[Tensor] = ()  # [slots, ...]

    def allocate_cache(self, capacity: Capacity) -> None:  # noqa: B027 (most keep nothing)
        """Before its operations are recorded."""

    def begin(self, ops: Operations) -> None:  # noqa: B027
        """It must not change the residual."""

    @abstractmethod
    def end(self, ops: Operations) -> None: ...


class LoadedRescale(Part):
    """Scales the residual."""

    def __init__(self, rescale: Rescale, layer: int, space: Workspace) -> None:
        self._hidden, self._scale = space.hidden, space.vector(layer, rescale.name).item()

    def end(self, ops: Operations) -> None:
        if self._scale != 1:
            ops.add(self._hidden, self._scale - 1, self._hidden)


class LoadedSublayer(Part):
    """Adds to the residual. One with a `role` is part of another, and keeps out of its buffers."""

    def __init__(self, sublayer: Sublayer, layer: int, space: Workspace, role: str = "") -> None:
        self._space = space
        self._norm_before, self._norm_after = (
            space.norm(layer, name) if name else None
            for name in (sublayer.norm_before, sublayer.norm_after)
        )
        width = space.decoder.hidden_size
        self._x = space.buffer(f"{role}normed", width) if sublayer.norm_before else space.hidden
        self._update = space.buffer(f"{role}update", width)

    def begin(self, ops: Operations, otherwise: Tensor | None = None) -> None:
        """With no norm before it, it reads `otherwise`, or else the residual."""
        if self._norm_before is not None:
            self._space.normalize(ops, self._space.hidden, self._norm_before, self._x)
            otherwise = None
        self._compute(ops, self._x if otherwise is None else otherwise)

    def end(self, ops: Operations) -> None:
        self.add_to(ops, self._space.hidden, self._space.decoder.residual_scale)

    def add_to(self, ops: Operations, out: Tensor, scale: float) -> None:
        if self._norm_after is None and scale == 1:
            self._project(ops, out, add=True)
            return
        self._project(ops, self._update, add=False)
        if self._norm_after is not None:
            self._space.normalize(ops, self._update, self._norm_after, self._update)
        ops.add(self._update, scale, out)

    @abstractmethod
    def _compute(self, ops: Operations, x: Tensor) -> None: ...

    @abstractmethod
    def _project(self, ops: Operations, out: Tensor, *, add: bool) -> None: ...


class PlainSublayer(LoadedSublayer):
    """One between two plain projections. `_compute` leaves `result` for the second."""

    result: Tensor

    def __init__(self, sublayer: Sublayer, layer: int, space: Workspace, role: str = "") -> None:
        super().__init__(sublayer, layer, space, role)
        self._inputs = space.projection(layer, *sublayer.inputs)
        self._output = space.projection(layer, sublayer.output)

    def _project(self, ops: Operations, out: Tensor, *, add: bool) -> None:
        self._output(ops, self.result, out, add=add)

"""The sublayers that work on each token by itself."""

import torch
from torch import Tensor

from tokenlane.engine.backends.base import Operations
from tokenlane.engine.backends.operands import SIGMOID, ExpertWeights, Routing
from tokenlane.engine.models.description import Experts, FeedForward, LayerInput, Router
from tokenlane.engine.models.sublayers.base import LoadedSublayer, PlainSublayer
from tokenlane.engine.models.sublayers.workspace import Workspace


class LoadedFeedForward(PlainSublayer):
    """The same one for every token."""

    def __init__(self, sublayer: FeedForward, layer: int, space: Workspace, role: str = "") -> None:
        super().__init__(sublayer, layer, space, role)
        self._activation, width = sublayer.activation, sublayer.width
        self._widened = space.buffer("widened", (1 + sublayer.gated) * width)
        self.result = self._widened[:, :width]
        self._factor = self._widened[:, width:] if sublayer.gated else None

    def _compute(self, ops: Operations, x: Tensor) -> None:
        self._inputs(ops, x, self._widened)
        ops.activate(self.result, self._activation, self._factor, self.result)


class LoadedLayerInput(PlainSublayer):
    """Mixes in the layer's own embedding."""

    def __init__(self, sublayer: LayerInput, layer: int, space: Workspace) -> None:
        super().__init__(sublayer, layer, space)
        self._activation, self._embedding = sublayer.activation, space.layer_inputs()[:, layer]
        self.result = space.buffer("widened", self._embedding.shape[1])

    def _compute(self, ops: Operations, x: Tensor) -> None:
        self._inputs(ops, x, self.result)
        ops.activate(self.result, self._activation, self._embedding, self.result)


class LoadedExperts(LoadedSublayer):
    """`_compute` does all that reads the input, but for the experts themselves."""

    def __init__(self, sublayer: Experts, layer: int, space: Workspace) -> None:
        super().__init__(sublayer, layer, space)
        router = sublayer.router
        self._router = space.projection(layer, router.name, exact=True)
        self._router_norm = router.norm and space.vector(layer, router.norm[0]) * router.norm[1]
        self._logits = space.buffer("router", router.experts)
        self._experts = ExpertWeights(
            inputs=[space.experts(layer, name, router.experts) for name in sublayer.inputs],
            output=space.experts(layer, sublayer.output, router.experts),
            width=sublayer.width,
            activation=sublayer.activation,
            routing=_routing(router, layer, space),
        )
        self._latent = [space.projection(layer, name) for name in sublayer.latent or ()]
        self._routed_norm = space.norm(layer, name) if (name := sublayer.routed_norm) else None
        self._shared = sublayer.shared and LoadedFeedForward(
            sublayer.shared, layer, space, "shared "
        )
        gate = sublayer.shared_gate
        self._shared_gate = space.projection(layer, gate, exact=True) if gate else None

    def _compute(self, ops: Operations, x: Tensor) -> None:
        space, routed = self._space, x
        if self._router_norm is not None:
            routed = space.buffer("routed", x.shape[1])
            space.normalize(ops, space.hidden, self._router_norm, routed)
        self._router(ops, routed, self._logits)
        if self._shared:
            self._shared.begin(ops, x)
        if self._shared and self._shared_gate:
            self._shared_gate(ops, x, gate := space.buffer("shared gate", 1))
            ops.activate(gate, SIGMOID, self._shared.result, self._shared.result)

    def _project(self, ops: Operations, out: Tensor, *, add: bool) -> None:
        if self._latent:
            inward, outward = self._latent
            x, mixed = (self._space.buffer(name, inward.width) for name in ("latent", "mixed"))
            inward(ops, self._x, x)
            ops.mix_experts(x, self._logits, self._experts, mixed, add=False)
            outward(ops, mixed, out, add=add)
        else:
            ops.mix_experts(self._x, self._logits, self._experts, out, add=add)
        if self._routed_norm is not None:
            assert not add, "a norm on the experts' sum needs one after the whole sublayer"
            self._space.normalize(ops, out, self._routed_norm, out)
        if self._shared:
            self._shared.add_to(ops, out, 1)


def _routing(router: Router, layer: int, space: Workspace) -> Routing:
    scales = space.vector(layer, router.scales) if router.scales else torch.ones(router.experts)
    return Routing(
        chosen=router.chosen,
        sigmoid=router.sigmoid,
        normalize=router.normalize,
        scales=space.on_device(scales * router.scale),
        bias=space.vector(layer, router.bias) if router.bias else None,
    )

"""gpt-oss: sinks, windows, and experts with biases and a clamped activation."""

from dataclasses import replace
from typing import Any

from tokenlane.engine.backends.operands import Activation
from tokenlane.engine.models.description import Decoder, Router
from tokenlane.engine.models.families.llama import with_windows
from tokenlane.engine.models.families.parts import experts
from tokenlane.engine.weights.lookup import Stored, parts_of


def gpt_oss(config: Any) -> Decoder:
    router = Router(
        name="mlp.router", experts=config.num_local_experts, chosen=config.num_experts_per_tok
    )
    steepness, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    sparse = replace(
        experts(router, config.intermediate_size, config.hidden_act),
        output="mlp.experts.down",
        activation=Activation("clamped_silu", steepness, limit),
    )
    in_turn = parts_of("mlp.experts.gate_up_proj", dict.fromkeys(sparse.inputs, 1), sparse.width)
    places = in_turn | {sparse.output: [Stored("mlp.experts.down_proj")]}
    transposed = {
        name: [x._replace(transposed=True) for x in each] for name, each in places.items()
    }
    return (
        with_windows(config)
        .with_attention(sinks="self_attn.sinks")
        .with_experts(sparse, transposed)
    )

"""OLMo 2: Llama with each block's norm after it, and norms over all queries and all keys."""

from typing import Any

from tokenlane.engine.models.description import Decoder
from tokenlane.engine.models.families.llama import llama
from tokenlane.engine.models.families.parts import QK_NORMS


def olmo2(config: Any) -> Decoder:
    return (
        llama(config)
        .with_attention(norm_before=None, qk_norms=QK_NORMS, norm_after="post_attention_layernorm")
        .with_feed_forwards(norm_before=None, norm_after="post_feedforward_layernorm")
    )

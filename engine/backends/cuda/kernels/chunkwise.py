"""A long chunk of a recurrent layer as matrix products, by flash-linear-attention.

It takes neither a slot of states nor a padded batch, so short chunks and graphs have our own scan.
"""

from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor


def recur(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decays: Tensor,
    rates: Tensor,
    state: Tensor,
    out: Tensor,
    *,
    delta_rule: bool,
) -> None:
    """As `recurrent.recur`, for one sequence. Its `state` is [heads, values, keys]."""
    heads, values, keys = state.shape
    q, k = (x.view(1, len(x), -1, keys) for x in (q, k))
    v, log_decays, rates = v.view(1, len(v), heads, values), log_decays[None], rates[None]
    carried = {"initial_state": state[None], "output_final_state": True, "state_v_first": True}
    if delta_rule:
        results, last = chunk_gated_delta_rule(
            q, k, v, log_decays, rates, use_qk_l2norm_in_kernel=True, **carried
        )
    else:
        q, k = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
        written = (v * rates[..., None]).to(v.dtype)
        results, last = chunk_simple_gla(q, k, written, log_decays, scale=1.0, **carried)
    out.copy_(results.view_as(out))
    state.copy_(last[0])

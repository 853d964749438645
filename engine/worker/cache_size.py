"""How the cache's memory is shared among blocks, the windows' blocks and recurrent states."""

from tokenlane.engine.local.messages import Load
from tokenlane.engine.models.cache_spec import CacheSpec, Capacity
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, blocks_for
from tokenlane.engine.scheduling.windows import most_window_blocks
from tokenlane.engine.worker.quotas import memory_quota
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.sizes import format_size

_SNAPSHOTS = 64  # the most that get memory of their own, beside the states of running sequences


def plan_capacity(load: Load, spec: CacheSpec, step_tokens: int, spare: int | None) -> Capacity:
    """`spare`: the bytes that a GPU has left during its largest step. None on the CPU."""
    options, context = load.options, blocks_for(load.context_length)
    memory, states = _memory(load, spec, spare), 1
    if state := spec.bytes_per_sequence:
        snapshots = _SNAPSHOTS * (spec.shares_prefixes and options.prefix_caching)
        states = max(min(memory // 2 // state, options.max_sequences + snapshots), 1)
        memory -= states * state
    most = options.max_sequences * context
    windowed = sum(x.bytes_per_token for x in spec.windowed) * BLOCK_TOKENS
    whole = spec.bytes_per_token * BLOCK_TOKENS - windowed
    even = memory // (whole + windowed) if spec.bytes_per_token else most
    if options.cache_bytes() is None:
        even = min(even, most)
    least = most_window_blocks(spec.window, step_tokens)
    if not windowed or least >= min(even, context):
        return Capacity(even, states=states)
    if not whole:  # The plain blocks then take no memory, and only name the prefixes.
        return Capacity(max(most, even), even, states)
    # Half, for many short sequences, unless the other layers need more for one long one.
    window_blocks = max(min(even, min(memory // 2, memory - context * whole) // windowed), least)
    return Capacity((memory - window_blocks * windowed) // whole, window_blocks, states)


def describe_capacity(spec: CacheSpec, capacity: Capacity) -> list[str]:
    """For the start-up message."""
    windowed = sum(x.bytes_per_token for x in spec.windowed)
    tokens, window_tokens = (capacity.blocks_of(x) * BLOCK_TOKENS for x in (None, spec.window))
    size = tokens * (spec.bytes_per_token - windowed) + window_tokens * windowed
    most = tokens if spec.bytes_per_token > windowed else window_tokens
    line = f"KV cache: {format_size(size)}, {most} tokens"
    if capacity.window_blocks:
        line += f"; layers with a window hold {window_tokens}, and free those that fall out of it"
    if not (state := spec.bytes_per_sequence):
        return [line]
    held = "running sequences" + " and snapshots" * spec.shares_prefixes
    return [line, f"recurrent state: {format_size(state)} each, for {capacity.states} {held}"]


def _memory(load: Load, spec: CacheSpec, spare: int | None) -> int:
    options, state = load.options, spec.bytes_per_sequence
    least = spec.bytes_per_token * BLOCK_TOKENS
    least = 2 * max(least, state) if state else least
    what = f"one block of {BLOCK_TOKENS} tokens" + " with its recurrent state" * bool(state)
    needs, memory = f"{what} needs {format_size(least)}", options.cache_bytes()
    if memory is None:
        if spare is None:
            two_contexts = 2 * load.context_length * spec.bytes_per_token
            memory = min(max(two_contexts, 1 << 30) * (2 if state else 1), memory_quota() // 4)
        elif (memory := int(spare * options.memory_fraction)) < least:
            raise ConfigError(
                f"the GPU has {format_size(spare)} left for the KV cache, of which "
                f"`memory_fraction` allows {format_size(memory)}, but {needs}"
            )
    elif spare is not None and memory > spare:
        raise ConfigError(
            f"`kv_cache_memory` is {format_size(memory)}, but only {format_size(spare)} "
            "is left on the GPU"
        )
    if memory < least:
        raise ConfigError(
            f"`kv_cache_memory` is {format_size(memory)}, but {needs}; "
            "give a size with its unit, such as `2GiB`"
        )
    return memory

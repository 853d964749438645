"""How many blocks the KV cache gets."""

from tokenlane.engine.local.messages import Load
from tokenlane.engine.scheduling.blocks import BLOCK_TOKENS, blocks_for
from tokenlane.engine.worker.quotas import memory_quota
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.sizes import format_size


def count_blocks(load: Load, bytes_per_token: int, spare: int | None) -> int:
    """`spare`: the bytes that a GPU has left during its largest step. None on the CPU."""
    block_bytes, options = bytes_per_token * BLOCK_TOKENS, load.options
    block = f"one block of {BLOCK_TOKENS} tokens needs {format_size(block_bytes)}"
    memory = options.cache_bytes()
    if memory is None:
        if spare is None:
            two_contexts = 2 * load.context_length * bytes_per_token
            memory = min(max(two_contexts, 1 << 30), memory_quota() // 4)
        elif (memory := int(spare * options.memory_fraction)) < block_bytes:
            raise ConfigError(
                f"the GPU has {format_size(spare)} left for the KV cache, of which "
                f"`memory_fraction` allows {format_size(memory)}, but {block}"
            )
        most_useful = options.max_sequences * blocks_for(load.context_length)
        memory = min(memory, most_useful * block_bytes)
    elif spare is not None and memory > spare:
        raise ConfigError(
            f"`kv_cache_memory` is {format_size(memory)}, but only {format_size(spare)} "
            "is left on the GPU"
        )
    if memory < block_bytes:
        raise ConfigError(
            f"`kv_cache_memory` is {format_size(memory)}, but {block}; "
            "give a size with its unit, such as `2GiB`"
        )
    return memory // block_bytes

# Two models on one port. Each has its own process and its own KV cache.
models:
  - source: HuggingFaceTB/SmolLM2-360M-Instruct
    name: chat
    executor: {kv_cache_memory: 1GiB}
  - source: HuggingFaceTB/SmolLM2-135M-Instruct
    name: quick
    context_length: 2048
    executor: {kv_cache_memory: 256MiB}

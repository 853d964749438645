# For other machines to call. Give it keys in TOKENLANE_API_KEY, and put TLS in front of it.
server:
  host: 0.0.0.0
  log_format: json
  limits: {queue: 200, n: 8}
models:
  - source: HuggingFaceTB/SmolLM2-360M-Instruct
    name: assistant

# This model's usual steps, written out. To add a step, `[my_step, default]` is enough.
server: {host: 127.0.0.1, port: 8000}
models:
  - source: HuggingFaceTB/SmolLM3-3B
    name: assistant
    executor: {kind: local, device: auto}
    input:
      chat: [normalize_text, describe_schema, adapt_history, chat_template, tokenize]
      completion: [raw_prompt, tokenize]
    output:
      - detokenize
      - split_reasoning: {format: auto}
      - parse_tools: {format: auto}
      - stop_strings

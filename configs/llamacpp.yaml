# In front of `llama-server -m smollm2-360m-instruct-q8_0.gguf --port 8080`.
models:
  - source: HuggingFaceTB/SmolLM2-360M-Instruct   # the model that the GGUF file was made from
    name: assistant
    executor: {kind: llamacpp, url: "http://127.0.0.1:8080"}

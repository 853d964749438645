# One of any number of replicas, in front of a vLLM that spans two nodes. See docs/scaling.md.
#
#   node 0:  vllm serve $MODEL --enable-scale-out --enable-prompt-tokens-details \
#              --tensor-parallel-size 8 --pipeline-parallel-size 2 \
#              --nnodes 2 --node-rank 0 --master-addr node0 --api-key $VLLM_API_KEY
#   node 1:  vllm serve $MODEL --tensor-parallel-size 8 --pipeline-parallel-size 2 \
#              --nnodes 2 --node-rank 1 --master-addr node0 --headless
server:
  host: 0.0.0.0
  workers: 4
store:
  url: ${STORE_URL:-postgresql://tokenlane@database/tokenlane}
models:
  # Only its tokenizer, template and configuration are read here.
  - source: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    name: assistant
    executor:
      kind: vllm               # or sglang
      url: ${VLLM_URL:-http://node0:8000}
      api_key: ${VLLM_API_KEY:-}

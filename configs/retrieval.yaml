# Chat, embeddings and reranking on one port. Each model's task is read from its files.
models:
  - {source: HuggingFaceTB/SmolLM2-135M-Instruct, name: chat}
  - {source: sentence-transformers/all-MiniLM-L6-v2, name: embed}
  - {source: cross-encoder/ms-marco-MiniLM-L6-v2, name: rerank}

# PYTHONPATH=examples/retrieval tokenlane serve -c examples/retrieval/deployment.yaml
models:
  - source: HuggingFaceTB/SmolLM2-360M-Instruct
    name: librarian
    middleware:
      - retrieval:Retrieval:
          model: embedder
          passages:
            https://example.com/ferry: The ferry to the island leaves at nine in the morning.
            https://example.com/museum: The museum is closed on Mondays.
            https://example.com/bakery: The bakery sells rye bread and cinnamon buns.
    input: {completion: false}
  - source: sentence-transformers/all-MiniLM-L6-v2
    name: embedder

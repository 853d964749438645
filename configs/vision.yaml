# A model that sees. Data URLs always work; these options also allow some http(s) URLs.
models:
  - source: HuggingFaceTB/SmolVLM-256M-Instruct
    name: vision
    input:
      chat:
        - decode_images: {allowed_media_domains: [upload.wikimedia.org], max_images: 8}
        - default

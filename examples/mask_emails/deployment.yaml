models:
  - source: HuggingFaceTB/SmolLM2-135M-Instruct
    name: private
    input:
      chat: [mask_emails, default]
      completion: false
    output: [restore_emails, default]

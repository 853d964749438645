models:
  - source: HuggingFaceTB/SmolLM2-135M-Instruct
    name: private
    input:
      chat: [mask_emails, normalize_text, describe_schema, adapt_history, describe_tools, chat_template, tokenize]
    output: [detokenize, split_reasoning, parse_tools, restore_emails, stop_strings]

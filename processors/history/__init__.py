"""The changes by which `adapt_history` fits a conversation to a template."""

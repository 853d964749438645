"""How each model family writes tool calls and reasoning."""

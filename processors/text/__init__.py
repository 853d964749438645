"""Finding and replacing text that arrives in pieces."""

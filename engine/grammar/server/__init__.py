"""In the server: asking for grammars, caching them, and sending them to a worker."""

"""The server's side of a local model, and the messages that it exchanges with the worker."""

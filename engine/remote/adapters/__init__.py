"""One module for each engine: the request that it takes, and the stream that it gives."""

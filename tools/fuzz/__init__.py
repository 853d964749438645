"""Fuzzers of our own parsers. `__main__.py` says how to run them."""

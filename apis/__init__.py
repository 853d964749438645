"""The HTTP APIs: wire types in, pipeline events out."""

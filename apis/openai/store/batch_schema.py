"""The tables of files and batches."""

from tokenlane.apis.openai.store.schema import metadata

__all__ = ["metadata"]

"""GGUF files. The server describes one in a folder, and the worker reads its tensors."""

from pathlib import Path

GGUF_INDEX = "gguf_tensors.json"  # In a model's folder, it says where each tensor lies.


def is_gguf(folder: Path) -> bool:
    return (folder / GGUF_INDEX).is_file()

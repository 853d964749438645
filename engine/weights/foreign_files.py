"""Says what a model's files are, where they are not a model that can be served."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import list_repo_files

from tokenlane.pipeline.errors import ConfigError


def refuse_foreign_files(source: str) -> None:
    """For a source that lacks something, to give the reason that its user would understand."""
    names = _file_names(source)
    if files := sorted(name for name in names if name.lower().endswith(".gguf")):
        example = Path(source, files[0]) if Path(source).is_dir() else f"{source}:Q4_K_M"
        raise ConfigError(f"`{source}` holds GGUF files. Name one of them, as in `{example}`")
    if any(name.startswith(("adapter_config.", "adapter_model.")) for name in names):
        raise ConfigError(
            f"`{source}` is an adapter, such as LoRA, not a whole model. List it under `adapters` "
            "in its base model's entry"
        )


def _file_names(source: str) -> list[str]:
    path = Path(source)
    if path.is_dir():
        return [file.name for file in path.iterdir()]
    if not path.exists():
        with suppress(Exception):  # The caller has its own, plainer reason.
            return list_repo_files(source)
    return [path.name]

"""Says what a model's files are, where they are not a model that can be served."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import list_repo_files

from tokenlane.pipeline.errors import ConfigError


def refuse_foreign_files(source: str) -> None:
    """For a source that lacks something, to give the reason that its user would understand."""
    names = _file_names(source)
    if any(name.lower().endswith(".gguf") for name in names):
        raise ConfigError(
            f"`{source}` is a GGUF model, which Tokenlane cannot read. Serve the model that it "
            "was made from, on the `llamacpp` executor if this file is to run"
        )
    if any(name.startswith(("adapter_config.", "adapter_model.")) for name in names):
        raise ConfigError(
            f"`{source}` is an adapter, such as LoRA, not a whole model. Merge it into its base "
            "model with PEFT's `merge_and_unload`, and serve the result"
        )


def _file_names(source: str) -> list[str]:
    path = Path(source)
    if path.is_dir():
        return [file.name for file in path.iterdir()]
    repository, _, quantization = source.partition(":")
    if quantization and repository.count("/") == 1:  # as llama.cpp names a file on the hub
        return [f"{quantization}.gguf"]
    if path.suffix != ".gguf" and not path.exists():
        with suppress(Exception):  # The caller has its own, plainer reason.
            return list_repo_files(source)
    return [path.name]

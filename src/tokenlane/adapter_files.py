"""Finds a LoRA adapter's files, and refuses the kinds whose results would not be PEFT's."""

import json
from pathlib import Path

from tokenlane.model_files import from_hub
from tokenlane.pipeline.errors import ConfigError

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
# Settings under which an adapter is more than a product of two matrices on an unchanged base.
_VARIANTS = (
    "use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "layer_replication",
    "target_parameters", "trainable_token_indices", "alora_invocation_tokens", "arrow_config",
)  # fmt: skip
# Other initializations, such as PiSSA, change the base.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def locate_adapter(name: str, source: str | None) -> Path:
    if source is None:
        raise ConfigError(f"`{name}` needs a folder or a hub id, since its model runs here")
    folder = Path(source) if Path(source).is_dir() else from_hub(source, [_CONFIG, *_WEIGHTS])
    try:
        config = dict(json.loads((folder / _CONFIG).read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(f"`{source}` has no readable {_CONFIG}: {error}") from None
    if not any((folder / file).is_file() for file in _WEIGHTS):
        raise ConfigError(f"`{source}` has no {_WEIGHTS[0]}")
    if (kind := config.get("peft_type")) != "LORA":
        raise ConfigError(f"`{name}` is of the kind {kind}, and only LoRA is served")
    refused = [key for key in _VARIANTS if config.get(key)]
    refused += ["bias"] * (config.get("bias", "none") != "none")
    refused += ["init_lora_weights"] * (config.get("init_lora_weights") not in _PLAIN_STARTS)
    if refused:
        raise ConfigError(
            f"`{name}` sets `{refused[0]}`, which is not served. Merge it into its base with "
            "PEFT's `merge_and_unload`, and serve the result"
        )
    return folder

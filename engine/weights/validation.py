"""Refuses weights that would load, but not mean what they were saved to mean."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from tokenlane.engine.worker.notes import summary
from tokenlane.pipeline.errors import ConfigError

_METHODS = {"awq": "AWQ", "gptq": "GPTQ", "fp8": "FP8", "mxfp4": "MXFP4", "modelopt": "ModelOpt"}
_ADVICE = "Serve the unquantized model, which `weights: int8` halves, or use a remote executor"
# As safetensors spells them, and as torch does.
_PLAIN_FLOAT = re.compile(r"B?F(16|32|64)|b?float(16|32|64)")
_INTEGER = re.compile(r"[IU]\d+|BOOL|u?int\d+|bool")
_HARMLESS = re.compile(
    r"""
    (inv_freq|(cos|sin)_cached|position_ids|masked_bias|causal_mask)$  # computed from the config
    | (^|\.)(attn|attention)\.bias$                                    # an old causal mask
    | \.(k|v|kv)_scale$ | \._extra_state$                              # for FP8 caches or training
    | (^|\.)(mtp|mtp_layers|v_head|value_head)\.                       # heads that do not generate
    | (^|\.)(vision|visual|audio|multi_modal|mm)(_\w+)?\.              # for other inputs than text
    """,
    re.VERBOSE,
)


class StoredTensor(NamedTuple):
    name: str
    dtype: str
    elements: int


def quantization_of(config: Any) -> dict[str, Any]:
    found = (
        getattr(each, "quantization_config", None) for each in (config, config.get_text_config())
    )
    return dict(next(filter(None, found), {}))


def why_transformers_cannot_unpack(declared: dict[str, Any]) -> str:
    """Empty if it can, with the packages that are installed."""
    from transformers.quantizers.auto import AutoHfQuantizer

    try:
        quantizer = AutoHfQuantizer.from_config(declared, pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:
        return summary(error)
    return ""


def check_quantization(folder: Path, config: Any) -> None:
    """Before weights are fetched that only transformers could unpack."""
    if declared := quantization_of(config):
        if reason := why_transformers_cannot_unpack(declared):
            method = str(declared.get("quant_method") or "a method that it does not name")
            raise ConfigError(
                f"it is quantized with {_METHODS.get(method.lower(), method)}, which Tokenlane "
                f"cannot read in this form. {_ADVICE}. Nor can transformers here: {reason}"
            )
        return
    file = folder / "hf_quant_config.json"
    modelopt = json.loads(file.read_bytes()).get("quantization", {}) if file.is_file() else {}
    if algorithm := modelopt.get("quant_algo"):  # Without one it describes only the KV cache.
        raise ConfigError(
            f"it is a ModelOpt {algorithm} checkpoint (see its {file.name}), which Tokenlane "
            f"cannot read. {_ADVICE}"
        )


def check_dtypes(files: Iterable[Path]) -> None:
    """Of a model that declares no quantization. Casting would turn codes into wrong weights."""
    for file in files:
        for name, dtype, _ in stored_tensors(file):
            index = _INTEGER.fullmatch(dtype) and not name.endswith("weight")
            if not (_PLAIN_FLOAT.fullmatch(dtype) or index or _HARMLESS.search(name)):
                raise ConfigError(
                    f"its tensor `{name}` has the dtype {dtype}, so it is quantized in a way that "
                    f"Tokenlane cannot read. {_ADVICE}"
                )


def stored_tensors(file: Path) -> Iterator[StoredTensor]:
    """Without reading their values."""
    if file.suffix == ".safetensors":
        with safe_open(file, "pt") as opened:
            names = opened.keys()
            for name in names:
                header = opened.get_slice(name)
                yield StoredTensor(name, header.get_dtype(), math.prod(header.get_shape()))
    else:
        for name, value in torch.load(file, "meta", weights_only=True).items():
            if isinstance(value, torch.Tensor):
                yield StoredTensor(name, str(value.dtype).removeprefix("torch."), value.numel())


def check_unused(names: Iterable[str], config: Any) -> None:
    """`names` are the tensors that the model has no place for."""
    text = config.get_text_config()
    first = getattr(text, "num_hidden_layers", 0)
    # Layers for multi-token prediction are numbered after the model's own.
    drafting = range(first, first + (getattr(text, "num_nextn_predict_layers", 0) or 0))
    unused = sorted(
        name
        for name in names
        if not (_HARMLESS.search(name) or any(f"layers.{index}." in name for index in drafting))
    )
    if unused:
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise ConfigError(
            f"its weights hold `{unused[0]}`{others}, which `{config.model_type}` has no place "
            "for, so its answers would be wrong. It may be quantized, hold an adapter, or have "
            "another model's config.json"
        )

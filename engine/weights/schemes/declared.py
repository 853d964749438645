"""Whether a checkpoint's declared quantization is one that we read."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenlane.engine.weights.validation import quantization_of

_MODELOPT = {
    "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES", "MXFP8", "NVFP4",
    "W4A16_NVFP4", "MIXED_PRECISION",
}  # fmt: skip
_COMPRESSED = {
    "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class Scheme:
    """What the tensors' names, dtypes and shapes leave open."""

    name: str
    spans: tuple[int, ...] = (128,)  # the sizes that its groups and blocks may have
    bits: int = 4  # of AWQ's and GPTQ's codes
    zero_bias: int = 0  # GPTQ's first format stores each zero point less one.


def find_scheme(folder: Path, config: Any) -> Scheme | None:
    """None if it is not quantized, or in another way."""
    declared = quantization_of(config)
    method = str(declared.get("quant_method") or "").lower()
    if method == "compressed-tensors":
        return _compressed_tensors(declared)
    if method == "mxfp4":
        return Scheme("MXFP4")
    if method == "fp8":
        return Scheme("FP8", tuple(declared.get("weight_block_size") or (128,)))
    bits, spans = declared.get("bits", 4), (declared.get("group_size") or 128,)
    if method == "awq":
        layout = str(declared.get("version") or declared.get("format") or "gemm").lower()
        return Scheme("AWQ", spans) if (layout, bits) == ("gemm", 4) else None
    if method == "gptq":
        layout = str(declared.get("checkpoint_format") or declared.get("format") or "gptq").lower()
        known = (
            layout in ("gptq", "gptq_v2")
            and bits in (4, 8)
            and not declared.get("is_marlin_format")
        )
        return Scheme("GPTQ", spans, bits, int(layout == "gptq")) if known else None
    if declared and not method.startswith("modelopt"):
        return None
    file = folder / "hf_quant_config.json"
    described = json.loads(file.read_bytes()).get("quantization", {}) if file.is_file() else {}
    algorithm = declared.get("quant_algo") or described.get("quant_algo")
    layers = declared.get("quantized_layers") or described.get("quantized_layers") or {}
    used = {algorithm, *(layer.get("quant_algo") for layer in layers.values())}
    return Scheme(f"ModelOpt {algorithm}") if used <= _MODELOPT else None


def _compressed_tensors(declared: dict[str, Any]) -> Scheme | None:
    groups = (declared.get("config_groups") or {}).values()
    weights = [group["weights"] for group in groups if group.get("weights")]
    formats = {declared.get("format"), *(group.get("format") for group in groups)} - {None}
    sparse = (declared.get("sparsity_config") or {}).get("format", "dense") != "dense"
    # A transform, such as a rotation, would have to be applied to the activations too.
    if sparse or declared.get("transform_config") or not (weights and formats <= _COMPRESSED):
        return None
    if any(each.get("num_bits", 8) not in (4, 8) for each in weights):
        return None
    spans = (x for w in weights for x in (w.get("group_size"), *(w.get("block_structure") or ())))
    return Scheme("compressed-tensors", tuple(filter(None, spans)))

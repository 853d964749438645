"""Quantized checkpoints, each with the weights that its makers' code unpacks from it."""

import json

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter, ModelOptConverter
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

FORMATS = {
    "FP8": "float-quantized",
    "FP8_DYNAMIC": "float-quantized",
    "FP8_BLOCK": "float-quantized",
    "MXFP8A16": "mxfp8-quantized",
    "W8A8": "int-quantized",
    "W8A16": "pack-quantized",
    "W4A16": "pack-quantized",
    "W4A16_ASYM": "pack-quantized",
    "NVFP4A16": "nvfp4-pack-quantized",
    "MXFP4A16": "mxfp4-pack-quantized",
}

# Each maker takes a weight. It gives the layer's tensors, their values and the declared config.


def compressed_tensors(weight, preset):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    args, state = scheme.weights, {"weight": weight}
    rows = {"tensor": len(weight), "block": 128}.get(args.strategy, 1)
    columns = 128 if args.strategy == "block" else args.group_size or weight.shape[1]
    most, least = (
        sign * functional.max_pool2d(sign * weight[None], (rows, columns), ceil_mode=True)[0]
        for sign in (1, -1)
    )
    if args.strategy == "tensor":
        most, least = most[0], least[0]
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    found = calculate_qparams(least, most, args, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = found
    compressor = BaseCompressor.get_value_from_registry(FORMATS[preset])
    parts = compressor.compress(state, scheme)
    declared = {"format": FORMATS[preset], "config_groups": {"0": scheme.model_dump(mode="json")}}
    values = compressor.decompress(parts, scheme)["weight"]
    return parts, values, {"quant_method": "compressed-tensors"} | declared


def transformers_fp8(weight, _):
    parts, *_ = compressed_tensors(weight, "FP8_BLOCK")
    codes, scales = parts["weight"], parts["weight_scale"]
    declared = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return {"weight": codes, "weight_scale_inv": scales}, values, declared


def modelopt(weight, algorithm):
    """By way of compressed-tensors' converter."""
    preset = {"FP8": "FP8", "NVFP4": "NVFP4A16"}[algorithm]
    made, *_ = compressed_tensors(weight, preset)
    parts = {"input_scale": torch.tensor(0.1), "weight_scale": made["weight_scale"].squeeze()}
    if algorithm == "FP8":
        parts["weight"] = made["weight"]
    else:
        parts |= {
            "weight": made["weight_packed"],
            "weight_scale_2": 1 / made["weight_global_scale"][0],
        }
    declared = {"quantization": {"quant_algo": algorithm}}
    return parts, _converted(ModelOptConverter(quant_algo=algorithm), parts, preset), declared


def awq(weight, _):
    """Any bits are valid, so only compressed-tensors' converter says what they mean."""
    outputs, inputs = weight.shape
    qweight, qzeros = (
        torch.randint(-(2**31), 2**31, (rows, outputs // 8), dtype=torch.int32)
        for rows in (inputs, inputs // 128)
    )
    scales = (torch.rand(inputs // 128, outputs) * weight.std() / 4).half()
    parts = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    values = _converted(AutoAWQConverter(), parts | {"scales": scales.float()}, "W4A16_ASYM")
    return parts, values, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}


def gptq(weight, variant):
    """As AutoGPTQ defines it: scales[g_idx] * (code - zeros[g_idx]), with zeros stored less one."""
    (outputs, inputs), bits, group = (
        weight.shape,
        8 if "8" in variant else 4,
        96 if "ragged" in variant else 64,
    )
    half, groups = 1 << bits - 1, -(-inputs // group)
    codes = torch.randint(-half, half, (inputs, outputs), dtype=torch.int8)
    zeros = torch.randint(-2, 3, (groups, outputs), dtype=torch.int8) * ("asymmetric" in variant)
    scales = (torch.rand(groups, outputs) * weight.std() * 2 / half).half()
    order = torch.randperm(inputs) if "desc_act" in variant else torch.arange(inputs)
    parts = {
        "qweight": pack_to_int32(codes, bits, packed_dim=0),
        "qzeros": pack_to_int32(zeros - int("v2" not in variant), bits),
        "scales": scales,
        "g_idx": (order // group).int(),
    }
    values = scales.float()[order // group] * (codes.float() - zeros[order // group])
    declared = {"quant_method": "gptq", "bits": bits, "group_size": group}
    return (
        parts,
        values.T,
        declared | {"checkpoint_format": "gptq_v2" if "v2" in variant else "gptq"},
    )


def _converted(converter, parts, preset):
    converted = converter.process({f"layer.{name}": x.clone() for name, x in parts.items()})
    state = {name.removeprefix("layer."): x for name, x in converted.items()}
    compressor = BaseCompressor.get_value_from_registry(FORMATS[preset])
    return compressor.decompress(state, preset_name_to_scheme(preset, ["Linear"]))["weight"]


@torch.no_grad()
def quantize_checkpoint(folder, maker, variant, pattern="_proj.weight"):
    """Rewrites it. Returns the values of the weights that it has quantized."""
    tensors, values = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(pattern) and "vision" not in name]:
        parts, values[name], declared = maker(tensors.pop(name), variant)
        tensors |= {name.removesuffix("weight") + part: x for part, x in parts.items()}
    tensors = {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if "quantization" in declared:
        (folder / "hf_quant_config.json").write_text(json.dumps(declared))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": declared}))
    return values

"""Writes a transformers folder as GGUF, with the rearrangements of llama.cpp's converter."""

import json

import gguf
from safetensors.torch import load_file
from transformers import AutoConfig

VOCABULARY = 300  # tokens of a tiny model


def write_gguf(file, folder, *, tokenizer=None, kind="Q8_0", amend=lambda writer: None, **options):
    """`tokenizer` is a folder with SmolLM2's. `options` are the writer's."""
    config = AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(file, config.model_type, **options)
    for key, add in {
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_hidden_layers": writer.add_block_count,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "head_dim": writer.add_key_length,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }.items():
        if value := getattr(config, key, None):
            add(value)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    add_tokenizer(writer, tokenizer or folder)
    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    names = gguf.TensorNameMap(architecture, config.num_hidden_layers)
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    for name, weight in load_file(folder / "model.safetensors").items():
        neighbours = config.model_type in ("llama", "smollm3", "granite")
        if neighbours and name.split(".")[-2] in ("q_proj", "k_proj"):
            # transformers rotates a head's two halves against each other, llama.cpp its neighbours.
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        values = gguf.quantize(weight.float().numpy(), stored)
        own = names.get_name(name, try_suffixes=[".weight", ".bias"])
        writer.add_tensor(own, values, raw_dtype=stored)
    amend(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def add_tokenizer(writer, folder):
    described = json.loads((folder / "tokenizer.json").read_text())
    ids, special = described["model"]["vocab"], {x["content"] for x in described["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if x in special else gguf.TokenType.NORMAL for x in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

"""Writes a GGUF file in the shape of Qwen3-30B-A3B, with random Q4_K weights. It takes 16 GiB.

    python benchmarks/large_experts.py ANY.gguf OUT.gguf

The tokenizer and the chat template come from the first file, padded to Qwen's size.
"""

import argparse
import math

import gguf
import numpy as np

LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD, VOCABULARY = 48, 2048, 32, 4, 128, 151_936
EXPERTS, CHOSEN, WIDTH = 128, 8, 768
Q4_K = gguf.GGMLQuantizationType.Q4_K
BLOCK_WEIGHTS, BLOCK_BYTES = gguf.GGML_QUANT_SIZES[Q4_K]


def shapes():
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (HIDDEN,)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (HEAD,)),
        **dict.fromkeys(("attn_k", "attn_v"), (KV_HEADS * HEAD, HIDDEN)),
        "attn_q": (HEADS * HEAD, HIDDEN),
        "attn_output": (HIDDEN, HEADS * HEAD),
        "ffn_gate_inp": (EXPERTS, HIDDEN),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), (EXPERTS, WIDTH, HIDDEN)),
        "ffn_down_exps": (EXPERTS, HIDDEN, WIDTH),
    }
    outer = dict.fromkeys(("token_embd", "output"), (VOCABULARY, HIDDEN))
    inner = {f"blk.{n}.{name}": shape for n in range(LAYERS) for name, shape in layer.items()}
    return outer | {"output_norm": (HIDDEN,)} | inner


def tensors(rng):
    """All quantized tensors are views of one run of blocks, whose weights spread by about 0.02."""
    blocks = rng.integers(256, size=(VOCABULARY * HIDDEN // BLOCK_WEIGHTS, BLOCK_BYTES), dtype="u1")
    blocks[:, :4] = np.array([0.004, 0.03], np.float16).view(np.uint8)
    blocks[:, 4:16] = [1] * 8 + [0x11] * 4  # Each group's scale and minimum are 1.
    for name, shape in shapes().items():
        if len(shape) == 1:
            yield name, np.ones(shape, np.float32), None
        elif name.endswith("ffn_gate_inp"):
            yield name, rng.normal(0, 0.02, shape).astype(np.float32), None
        else:
            count = math.prod(shape) // BLOCK_WEIGHTS
            start = rng.integers(len(blocks) - count + 1)
            yield name, blocks[start : start + count].reshape(*shape[:-1], -1), Q4_K


def copy_tokenizer(writer, file):
    for name, field in gguf.GGUFReader(file).fields.items():
        if name.startswith("tokenizer."):
            value = field.contents()
            if name.endswith(".tokens"):
                value += [f"[PAD{n}]" for n in range(len(value), VOCABULARY)]
            elif name.endswith(".token_type"):
                value += [int(gguf.TokenType.UNUSED)] * (VOCABULARY - len(value))
            writer.add_key_value(name, value, *field.types)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tokenizer")
    parser.add_argument("out")
    arguments = parser.parse_args()
    writer = gguf.GGUFWriter(arguments.out, "qwen3moe")
    for add, value in {
        writer.add_block_count: LAYERS,
        writer.add_context_length: 8192,
        writer.add_embedding_length: HIDDEN,
        writer.add_feed_forward_length: CHOSEN * WIDTH,
        writer.add_head_count: HEADS,
        writer.add_head_count_kv: KV_HEADS,
        writer.add_key_length: HEAD,
        writer.add_value_length: HEAD,
        writer.add_layer_norm_rms_eps: 1e-6,
        writer.add_expert_count: EXPERTS,
        writer.add_expert_used_count: CHOSEN,
        writer.add_expert_feed_forward_length: WIDTH,
    }.items():
        add(value)
    copy_tokenizer(writer, arguments.tokenizer)
    for name, data, kind in tensors(np.random.default_rng(0)):
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()

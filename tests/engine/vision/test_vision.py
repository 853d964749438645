"""Tiny random vision models, from a request to logprobs, against transformers."""

import copy
import shutil
from itertools import product

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import schemes
from support.conversations import user
from support.engines import TINY, Result, random_model, request
from support.families import DELTA_NET, GEMMA_4_SMALL
from support.models import SEEING_TEMPLATE, prepare, served
from support.pictures import noise, part, text
from tokenlane.engine.local.messages import Load, LocalOptions, Submit
from tokenlane.engine.vision.server.expansion import PlaceholderExpander
from tokenlane.engine.worker.loader import load_engine
from tokenlane.model_files import load_model_info
from tokenlane.pipeline.errors import ConfigError

TOKENS = ["<image>", "<start_of_image>", "<end_of_image>", "<|vision_start|>"]
IMAGE, START, END, VISION_START = range(49152, 49156)
TEXT = TINY | {"vocab_size": 49160, "max_position_embeddings": 512}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TOWER |= {"image_size": 32, "patch_size": 4}
QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 48,
}
GRID = {
    "head_dim": 12,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]},
}
QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": VISION_START}
SQUARE = {"size": {"height": 32, "width": 32}}
CROPPED = {"size": {"shortest_edge": 32}, "crop_size": 32}
QWEN_SIZES = {"patch_size": 4, "min_pixels": 64, "max_pixels": 4096}
LLAVA = {"image_token_index": IMAGE, "vision_config": TOWER | {"model_type": "clip_vision_model"}}

MODELS = {
    "llava": ("fast path", "llava", LLAVA | {"text_config": TEXT}, "CLIP", CROPPED),
    "llava-gemma": (
        "paged",
        "llava",
        LLAVA | {"text_config": TEXT | {"model_type": "gemma", "head_dim": 12}},
        "CLIP",
        CROPPED,
    ),
    "gemma3": (
        "fast path",
        "gemma3",
        {
            "text_config": TEXT
            | {
                "head_dim": 12,
                "sliding_window": 9,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
            },
            "vision_config": TOWER,
            "mm_tokens_per_image": 16,
            **{"image_token_index": IMAGE, "boi_token_index": START, "eoi_token_index": END},
        },
        "Gemma3",
        SQUARE,
    ),
    "gemma4": (
        "fast path",
        "gemma4",
        {
            "text_config": TEXT
            | GEMMA_4_SMALL
            | {"vocab_size_per_layer_input": 49160, "use_bidirectional_attention": "vision"},
            "vision_config": TOWER
            | {
                "head_dim": 16,
                "num_key_value_heads": 2,
                "pooling_kernel_size": 2,
                "position_embedding_size": 64,
            },
            **{"image_token_id": IMAGE, "boi_token_id": START, "eoi_token_id": END},
        },
        "Gemma4",
        {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    ),
    "qwen3.5": (
        "fast path",
        "qwen3_5",
        QWEN_IDS
        | {
            "text_config": TEXT | GRID | DELTA_NET | {"head_dim": 48},
            "vision_config": QWEN_TOWER | {"patch_size": 4, "num_position_embeddings": 16},
        },
        "Qwen2VL",
        QWEN_SIZES,
    ),
    "qwen2.5-vl": (
        "fast path",
        "qwen2_5_vl",
        QWEN_IDS
        | {
            "text_config": TEXT | GRID,
            "vision_config": QWEN_TOWER
            | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
        },
        "Qwen2VL",
        QWEN_SIZES,
    ),
    "qwen3-vl": (
        "fast path",
        "qwen3_vl",
        QWEN_IDS
        | {
            "text_config": TEXT | GRID,
            "vision_config": QWEN_TOWER
            | {"patch_size": 4, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
        },
        "Qwen2VL",
        QWEN_SIZES,
    ),
}


def save(folder, smol, model_type, settings, processor_name, sizes):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    random_model(transformers.AutoModelForImageTextToText, config).save_pretrained(folder)
    processor = getattr(transformers, f"{processor_name}ImageProcessorPil")(**sizes)
    processor.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol.folder)
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    placeholder = {"gemma3": "<start_of_image>", "gemma4": "<image>", "llava": "<image>"}.get(
        model_type, "<|vision_start|><image>"
    )
    tokenizer.chat_template = SEEING_TEMPLATE.replace("<image>", placeholder)
    tokenizer.save_pretrained(folder)
    return processor, tokenizer


def expand_as_transformers(model_type, prompt, inputs):
    if model_type == "gemma3":
        return prompt.replace(
            "<start_of_image>", f"\n\n<start_of_image>{'<image>' * 16}<end_of_image>\n\n"
        )
    if model_type == "gemma4":
        counts = map(int, inputs.pop("num_soft_tokens_per_image"))
        images = (f"<start_of_image>{'<image>' * count}<end_of_image>" for count in counts)
        return prompt.replace("<image>", "{}").format(*images)
    counts = (
        [64] * 2 if model_type == "llava" else (inputs["image_grid_thw"].prod(-1) // 4).tolist()
    )
    return prompt.replace("<image>", "{}").format(*("<image>" * count for count in counts))


@pytest.mark.parametrize(
    ("name", "kernels", "fp8"),
    [
        *product(MODELS, ["auto", "torch"], [False]),
        ("llava", "auto", True),
        ("gemma3", "auto", True),
    ],
)
def test_matches_transformers(smol, tmp_path, name, kernels, fp8):
    route, model_type, *details = MODELS[name]
    processor, tokenizer = save(tmp_path, smol, model_type, *details)
    if fp8:
        plain = load_file(tmp_path / "model.safetensors")
        values = schemes.quantize_checkpoint(tmp_path, schemes.modelopt, "FP8")
        (unpacked := tmp_path / "unpacked").mkdir()
        shutil.copy(tmp_path / "config.json", unpacked)
        save_file(plain | values, unpacked / "model.safetensors", {"format": "pt"})
    reference = transformers.AutoModelForImageTextToText.from_pretrained(
        unpacked if fp8 else tmp_path, attn_implementation="eager"
    )
    model = served(info := load_model_info(str(tmp_path)))
    options = LocalOptions(device="cpu", kernels=kernels, max_batch_tokens=13)
    engine, ready = load_engine(
        Load(
            source=info.source, folder=info.source, context_length=512, options=options, images=True
        )
    )
    assert route in ready.notes[0]
    expander, sent = PlaceholderExpander(info), []

    def send(message):
        sent.append(message)
        engine.handle(message)

    # The last two differ only in their second picture's pixels.
    albums = [
        [noise(1), noise(2, (16, 56))],
        [noise(1), noise(2, (16, 56))],
        [noise(1), noise(3, (16, 56))],
    ]
    results, prompts = [], []
    for index, (first, second) in enumerate(albums):
        prepared = prepare(
            model, [user([text("One\n"), part(first), part(second), text("and two.")])]
        )
        ids, placements, arrays = expander.expand(prepared.token_ids, prepared.images)
        assert expander.deliver([image.key for image in prepared.images], arrays, send)
        results.append(Result(request(ids, 5)))
        prompts.append(str(prepared.prompt))
        engine.handle(Submit(index, results[-1].request, None, placements))
    while engine.busy:
        outputs = engine.step()
        assert not outputs.failures
        for index, step in outputs.steps:
            results[index].steps.append(step)
    assert len(sent) == 3
    cached = [result.steps[0].cached_tokens for result in results]
    assert cached[1] > cached[2] and (cached[2] or engine.scheduler.states)

    for result, album, prompt in zip(results, albums, prompts, strict=True):
        inputs = dict(processor(images=album, return_tensors="pt"))
        inputs.pop("num_crops", None)
        ids = tokenizer.encode(expand_as_transformers(model_type, prompt, inputs))
        assert list(result.request.token_ids) == ids
        whole = torch.tensor([ids + result.ids])
        if model_type != "llava":
            inputs["token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"] = (
                whole == IMAGE
            ).long()
        with torch.no_grad():
            expected = (
                reference(input_ids=whole, **inputs).logits[0, len(ids) - 1 :].log_softmax(-1)
            )
        for row, token in zip(expected, result.tokens, strict=False):
            assert token.logprobs.logprob == pytest.approx(row[token.id].item(), abs=0.01)


def test_another_vision_model_is_refused_unless_it_is_served_for_text(smol, tmp_path):
    settings = LLAVA | {"text_config": TEXT}
    save(tmp_path, smol, "vipllava", settings, "CLIP", CROPPED)
    with pytest.raises(ConfigError, match="images: false"):
        served(load_model_info(str(tmp_path)))
    assert not served(load_model_info(str(tmp_path), images=False)).info.takes_images

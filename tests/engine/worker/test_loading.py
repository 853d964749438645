"""Random weights, and what a machine without a GPU does about one."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from support.engines import TINY, generate, load, request
from tokenlane.engine.local.messages import Encode, Load, LocalOptions
from tokenlane.engine.pooling.engine import PoolingEngine, load_pooling_engine
from tokenlane.engine.scheduling.blocks import BlockPool
from tokenlane.engine.scheduling.scheduler import Scheduler
from tokenlane.engine.scheduling.step_plan import Budget
from tokenlane.engine.vision.worker.placed import EncodedImage, PlacedImage
from tokenlane.engine.worker.loader import choose_device
from tokenlane.engine.worker.loop import Engine
from tokenlane.pipeline.errors import ConfigError


@pytest.mark.parametrize(
    ("route", "model_type", "settings"),
    [
        ("fast path", "qwen2", {"dtype": "bfloat16"}),
        ("fast path", "qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
        ("paged attention", "gpt2", {}),
    ],
)
def test_random_weights_need_only_a_config_and_are_always_the_same(
    tmp_path, route, model_type, settings
):
    AutoConfig.for_model(model_type, **TINY | settings).save_pretrained(tmp_path)
    replies = []
    for _ in range(2):
        engine, ready = load(tmp_path, weights="random")
        assert route in ready.notes[0]
        assert "weights are random" in ready.notes[1]
        replies.append([result.tokens for result in generate(engine, [request([5]), request([6])])])
    assert replies[0] == replies[1]
    assert replies[0][0] != replies[0][1]


def test_a_model_that_embeds_refuses_random_weights():
    options = LocalOptions(weights="random")
    with pytest.raises(ConfigError, match="only for models that generate"):
        load_pooling_engine(Load(source="", folder="", context_length=8, options=options))


def test_a_cuda_device_that_is_not_there_is_a_clear_error():
    count = torch.cuda.device_count()
    with pytest.raises(ConfigError, match=f"`device: cuda:{count}`, but torch finds {count} CUDA"):
        choose_device(LocalOptions(device=f"cuda:{count}"))


def test_the_loader_imports_neither_triton_nor_xgrammar():
    code = "import sys, tokenlane.engine.worker.loader\n"
    code += "print({'triton', 'xgrammar'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"weights": "fp8"}])
def test_options_of_a_gpu_are_refused_on_the_cpu(tmp_path, options):
    AutoConfig.for_model("llama", **TINY).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="needs a GPU"):
        load(tmp_path, **options)


def test_a_model_outside_the_fast_path_says_why(tmp_path):
    AutoConfig.for_model("gpt2", **TINY).save_pretrained(tmp_path)
    _, ready = load(tmp_path, weights="random")
    assert "no fast path: no family describes `gpt2`" in ready.notes
    assert ready.fallbacks == ("fast_path",)


def test_a_lost_device_ends_the_pooling_engine_but_a_bad_input_does_not():
    def fail(*_):
        raise RuntimeError("an illegal memory access")

    engine = PoolingEngine(fail)
    engine.handle(Encode(7, [1]))
    assert engine.step().failures == [(7, "the model raised RuntimeError")]
    engine = PoolingEngine(fail, check_device=fail)
    engine.handle(Encode(7, [1]))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        engine.step()


def test_a_device_that_is_lost_over_an_image_ends_the_engine():
    def fail(*_):
        raise RuntimeError("an illegal memory access")

    def step(**options):
        scheduler = Scheduler(BlockPool(1), Budget(tokens=1, sequences=1, logit_rows=1))
        engine = Engine(None, scheduler, None, vision=SimpleNamespace(advance=fail), **options)
        image = PlacedImage(EncodedImage(b"key", [{}], None, False), [0])
        engine.add(7, request([1]), images=[image])
        return engine.step()

    assert step().failures == [(7, "the vision encoder raised RuntimeError")]
    with pytest.raises(RuntimeError, match="illegal memory access"):
        step(check_device=fail)

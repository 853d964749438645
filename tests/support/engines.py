"""Running the engine in this process, and comparing it with transformers."""

from copy import deepcopy
from dataclasses import dataclass, field

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tokenlane.engine.local.messages import Load, LocalOptions
from tokenlane.engine.worker.loader import load_engine
from tokenlane.pipeline.executor import GenerationRequest

TINY = {
    "vocab_size": 211,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@torch.no_grad()
def random_model(auto_class, config):
    """With weights large and uneven enough for a fault to show."""
    torch.manual_seed(0)  # before it is built, since some of its first values stay
    model = auto_class.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            parameter.normal_(0, 0.2)
        elif "A_log" not in name:
            parameter += 0.3 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith(("expert_bias", "correction_bias", "layer_scalar")):
            buffer += 0.2 * torch.randn_like(buffer)
    return model


def save_tiny(folder, model_type, dtype=torch.float32, base=TINY, **settings):
    """Returns the fp32 reference."""
    config = AutoConfig.for_model(model_type, **deepcopy(base | settings))
    random_model(AutoModelForCausalLM, config).to(dtype).save_pretrained(folder)
    return load_reference(folder)


def load_reference(source):
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )
    if model.config.model_type == "nemotron_h":  # transformers 5.17 takes `time_step_min` for it.
        for layer in model.model.layers:
            layer.mixer.time_step_limit = model.config.time_step_limit
    return model


def load(folder, context_length=256, adapters=(), **options):
    options = LocalOptions(device="cpu", **options)
    return load_engine(
        Load(
            source=str(folder),
            folder=str(folder),
            context_length=context_length,
            options=options,
            adapters={name: str(path) for name, path in dict(adapters).items()},
        )
    )


def request(token_ids, max_tokens=8, **settings):
    settings = {"temperature": 0, "logprobs": 3} | settings
    return GenerationRequest(token_ids=tuple(token_ids), max_tokens=max_tokens, **settings)


@dataclass
class Result:
    request: GenerationRequest
    steps: list = field(default_factory=list)
    failure: str | None = None

    @property
    def tokens(self):
        return [token for step in self.steps for token in step.tokens]

    @property
    def ids(self):
        return [token.id for token in self.tokens]


def generate(engine, requests, stagger=0):
    """Runs them to the end. With `stagger`, each joins that many steps after the one before."""
    results = [Result(each) for each in requests]
    waiting = list(enumerate(requests))
    for step in range(100_000):
        while waiting and waiting[0][0] * stagger <= step:
            engine.add(*waiting.pop(0))
        if not engine.busy and not waiting:
            return results
        outputs = engine.step()
        for index, made in outputs.steps:
            results[index].steps.append(made)
        for index, reason in outputs.failures:
            results[index].failure = reason
    raise AssertionError("the engine does not finish")


@torch.no_grad()
def reference_logprobs(model, token_ids):
    """Row i is the distribution of token i + 1."""
    return model(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1)


def assert_matches(model, result, tolerance=0.05):
    prompt = list(result.request.token_ids)
    assert result.failure is None
    assert len(result.tokens) == result.request.max_tokens
    expected = reference_logprobs(model, prompt + result.ids)
    scored = list(enumerate(result.tokens, len(prompt) - 1))
    if result.request.prompt_logprobs is not None:
        assert [token.id for token in result.steps[0].prompt_logprobs] == prompt
        scored += enumerate(result.steps[0].prompt_logprobs[1:])
    for row, token in scored:
        for token_id, logprob in ((token.id, token.logprobs.logprob), *token.logprobs.top):
            assert abs(expected[row, token_id] - logprob) < tolerance, (row, token_id)
        assert abs(expected[row].max() - token.logprobs.top[0][1]) < tolerance

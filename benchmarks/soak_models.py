"""The soak's tiny models, whose right answers are known, and the deployment that serves them.

Only the *needles* have embeddings, and the one attention layer averages its context. So the model
repeats the needle that stands somewhere in its prompt, and can know it only from the KV cache.
"""

from itertools import product
from pathlib import Path

import numpy as np

CONSONANTS, VOWELS = "bdfgklmnpr", "aeiou"
NEEDLES = [" " + "".join(x).upper() for x in product(CONSONANTS, VOWELS, repeat=2)]
FILLERS = [" " + "".join(x) for x in product(CONSONANTS, VOWELS)]
KEYS = {name: f"key-of-{name}" for name in ("ana", "bo", "cy", "di")}
TEMPLATE_TOKENS = 3  # around one message
LIMITED_KEY = "key-of-ed"
STORE_KIB = 1024
WIDTH = 64
# Of one length, so that each is most like itself.
DIRECTIONS = np.random.default_rng(0).normal(size=(len(NEEDLES), WIDTH))
DIRECTIONS /= np.linalg.norm(DIRECTIONS, axis=1, keepdims=True)

_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_CONTROL = "endoftext system user assistant startoftranscript translate transcribe startofprev"
_CONTROL += " nospeech notimestamps"


def _vocabulary() -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Each word is one token. A needle's id is its place in `NEEDLES`."""
    words = [word.replace(" ", "Ġ") for word in (*NEEDLES, *FILLERS)]
    starts = dict.fromkeys(word[:end] for end in range(2, 6) for word in words)
    # As byte-level tokenizers spell them: printable bytes stand for themselves.
    alphabet = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    tokens = dict.fromkeys([*words, *starts, *alphabet])
    return {token: id for id, token in enumerate(tokens)}, [(x[:-1], x[-1]) for x in starts]


def token_ids(words: list[str]) -> list[int]:
    return [_IDS[word] for word in words]


_IDS = {word: id for id, word in enumerate([*NEEDLES, *FILLERS])}


def save_models(folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(*_vocabulary()))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in _CONTROL.split()])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>", chat_template=_TEMPLATE
    )
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_attention_heads=2,
        num_hidden_layers=1,
        tie_word_embeddings=True,
        rms_norm_eps=1e-12,
        **ends,
    )
    llama = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in llama.named_parameters():
        if "v_proj" in name or "o_proj" in name:
            weight.copy_(torch.eye(WIDTH))
        elif "norm" not in name:
            weight.zero_()
    llama.model.embed_tokens.weight[: len(NEEDLES)] = torch.tensor(DIRECTIONS * 16)
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    torch.manual_seed(0)
    whisper = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(
            vocab_size=len(tokenizer),
            d_model=8,
            max_target_positions=16,
            decoder_start_token_id=tokenizer.eos_token_id,
            begin_suppress_tokens=None,
            **ends,
            **{f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in sizes.items()},
        )
    )
    for name, model in (("llama", llama.bfloat16()), ("whisper", whisper)):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def deployment(
    *, clients: int, pool: int, sabotage: bool, edition: int = 0, engine: int = 0
) -> dict:
    """A new `edition` renames a model, to show that it is live. A new `engine` replaces that."""
    tokenize = {"tokenize": {"cache_memory": "1MiB"}}  # so that it fills early
    llama = {
        "source": "llama",
        "executor": {"kv_cache_memory": "512KiB", "threads": 1, "step_timeout": 600 + engine},
        "input": {"chat": [tokenize, "default"], "completion": [tokenize, "default"]},
    }
    middleware = [{"fallback": {"model": "plain"}}, "retry", "soak_plugins:SecondThought"]
    if sabotage:
        middleware.insert(0, "soak_plugins:Sabotage")
    # Out of reach, unless requests that have ended still count.
    limits = {"concurrent_requests": clients + 20, "tokens_per_minute": 10**9}
    keys = [
        {"name": name, "key": key, "weight": weight, "limits": limits}
        for weight, (name, key) in enumerate(KEYS.items(), 1)
    ]
    limits = {"concurrent_requests": 1, "requests_per_minute": 20}
    keys.append({"name": "ed", "key": LIMITED_KEY, "models": ["plain"], "limits": limits})
    return {
        "server": {"api_keys": keys, "log_format": "json"},
        "preprocess": {"workers": pool},
        "store": {
            "url": "sqlite:///store.db",
            "max_size": f"{STORE_KIB}KiB",
            "max_age_days": 120 / 86_400,
        },
        "models": [
            llama | {"name": "plain"},
            llama | {"name": "wrapped", "middleware": middleware},
            llama | {"name": f"edition-{edition}"},
            {"source": "llama", "name": "embedder", "task": "embed", "executor": {"threads": 1}},
            {"source": "whisper", "name": "ears", "executor": {"threads": 1}},
        ],
    }

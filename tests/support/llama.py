"""A real llama-server, with SmolLM2-135M converted for it."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import gguf
import httpx
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from support.models import SMOL
from support.servers import free_port, missing, wait_for

KEY = "key-of-the-engine"


def convert(file):
    folder = Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(file, "llama")
    for key, add in {
        "max_position_embeddings": writer.add_context_length,
        "hidden_size": writer.add_embedding_length,
        "intermediate_size": writer.add_feed_forward_length,
        "num_hidden_layers": writer.add_block_count,
        "num_attention_heads": writer.add_head_count,
        "num_key_value_heads": writer.add_head_count_kv,
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "rope_theta": writer.add_rope_freq_base,
    }.items():
        add(config[key])
    _add_tokenizer(writer, folder)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves against each other, llama.cpp its neighbours.
            weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.ndim == 2 else "F32"]
        values = gguf.quantize(weight.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _add_tokenizer(writer, folder):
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


class LlamaServer:
    """It keeps its port when it is started again."""

    def __init__(self, folder):
        self._program = os.environ.get("TOKENLANE_TEST_LLAMA") or shutil.which("llama-server")
        if not self._program:
            missing("llama-server")
        self._model, self.log = convert(folder / "model.gguf"), folder / "llama.log"
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120
        )
        self.executor = {"kind": "llamacpp", "url": self.url, "api_key": KEY}

    def start(self):
        def is_up():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(httpx.TransportError):
                return self.http.get("/health").status_code == 200

        command = [self._program, "-m", self._model, "--port", str(self._port), "--api-key", KEY]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*command, "-c", "4096", "-np", "2", "-t", "2", "--no-warmup"],
                stdout=log,
                stderr=log,
            )
        wait_for(is_up, 120)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def is_busy(self):
        return any(slot["is_processing"] for slot in self.http.get("/slots").json())

"""Models that the hub refuses, that are too large, or that bring code."""

import json
import shutil
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import torch

from support.engines import assert_matches, generate, load, request, save_tiny
from support.models import SMOL
from support.servers import free_port
from tokenlane import ConfigError
from tokenlane.engine.local.messages import Load, LocalOptions
from tokenlane.engine.worker.loader import load_engine
from tokenlane.model_files import load_model_info

OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({witness!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.end_headers()


@contextmanager
def hub_at(port):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("huggingface_hub.constants.ENDPOINT", "huggingface_hub.hf_api.api.endpoint"):
            patch.setattr(name, f"http://127.0.0.1:{port}")
        yield


@pytest.mark.parametrize(("source", "cause"), [("a/gated", "gated"), ("a/b", "no such model")])
def test_a_refusal_of_the_hub_is_one_line(source, cause):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub, hub_at(hub.server_port):
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        with pytest.raises(ConfigError, match=f"^.*{cause}.*HF_TOKEN$"):
            load_model_info(source)
        hub.shutdown()


def test_a_revision(smol):
    assert load_model_info(SMOL, revision=smol.folder.name).folder == smol.folder
    with pytest.raises(ConfigError, match="no-such-branch"):
        load_model_info(SMOL, revision="no-such-branch")
    with pytest.raises(ConfigError, match="`revision` is for models on the hub"):
        load_model_info(str(smol.folder), revision="main")


def test_without_a_network_only_a_cached_model_starts(smol):
    with hub_at(free_port()), pytest.raises(ConfigError, match="cannot be reached"):
        load_model_info("a/b")
    with socket.create_server(("127.0.0.1", 0)) as silent, hub_at(silent.getsockname()[1]):
        assert load_model_info(SMOL).folder == smol.folder


def test_too_little_memory_is_said_before_loading(tmp_path, monkeypatch):
    save_tiny(tmp_path, "llama")
    monkeypatch.setattr("tokenlane.engine.weights.memory.memory_quota", lambda: 1000)
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=0))
    with pytest.raises(ConfigError, match="of memory, but 1000 bytes is free"):
        load(tmp_path)


def test_a_model_that_loads_through_fp32_needs_the_memory_for_that(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=0))

    def load_with_a_half_to_spare(model_type):
        save_tiny(tmp_path / model_type, model_type, dtype=torch.bfloat16)
        size = (tmp_path / model_type / "model.safetensors").stat().st_size
        monkeypatch.setattr("tokenlane.engine.weights.memory.memory_quota", lambda: size * 3 // 2)
        return load(tmp_path / model_type)[1]

    assert "fast path" in load_with_a_half_to_spare("llama").notes[0]
    with pytest.raises(ConfigError, match="they load as 32-bit numbers"):
        load_with_a_half_to_spare("gpt_neox")


def test_a_models_code_runs_only_when_trusted(smol, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    folder, witness = tmp_path / "model", tmp_path / "ran"
    reference = save_tiny(folder, "llama")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol.folder / name, folder)
    (folder / "own.py").write_text(OWN_CODE.format(witness=str(witness)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(ConfigError, match="only with `trust_remote_code`"):
        load_model_info(str(folder))
    assert not witness.exists()
    assert load_model_info(str(folder), trust_remote_code=True).trust_remote_code
    paths = {"source": str(folder), "folder": str(folder)}
    engine, _ = load_engine(
        Load(**paths, context_length=64, options=LocalOptions(device="cpu"), trust_remote_code=True)
    )
    assert witness.exists()
    assert_matches(reference, generate(engine, [request([5, 6, 7])])[0])

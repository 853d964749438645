"""A real llama-server, with SmolLM2-135M converted for it."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from support.gguf_files import write_gguf
from support.models import SMOL
from support.servers import free_port, missing, wait_for

KEY = "key-of-the-engine"


def convert(file):
    folder = Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))
    return write_gguf(file, folder)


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

import json
import os
from pathlib import Path

import pytest

from support.gguf_files import VOCABULARY
from support.servers import missing


@pytest.fixture(scope="session")
def vocabulary(smol, tmp_path_factory):
    """SmolLM2's first tokens, which need few merges."""
    folder = tmp_path_factory.mktemp("vocabulary")
    described = json.loads(smol.tokenizer.to_str())
    model = described["model"]
    model["vocab"] = {token: i for token, i in model["vocab"].items() if i < VOCABULARY}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in model["vocab"]]
    (folder / "tokenizer.json").write_text(json.dumps(described))
    return folder


@pytest.fixture(scope="session")
def llama_source():
    named = os.environ.get("TOKENLANE_TEST_LLAMA_SOURCE")
    return Path(named or missing("llama.cpp's source, which TOKENLANE_TEST_LLAMA_SOURCE names,"))

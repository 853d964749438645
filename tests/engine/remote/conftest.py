import pytest

from support.llama import LlamaServer


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    server = LlamaServer(folder := tmp_path_factory.mktemp("llama"))
    try:
        server.start()
        yield server
    finally:
        server.kill()
        server.http.close()
        (folder / "model.gguf").unlink()

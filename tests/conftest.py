import gc

import pytest

from support.models import SMOL
from support.paths import ROOT
from tokenlane.model_files import load_model_info


@pytest.fixture(scope="session")
def smol():
    return load_model_info(SMOL)


def pytest_collection():
    gc.disable()


def pytest_collection_modifyitems(items):
    """The top folder's tests build packages. Left until last, they would run on one core."""
    items.sort(key=lambda item: item.path.parent != ROOT / "tests")


def pytest_collection_finish():
    """Or each full collection would walk all that the test modules have imported."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """What is made of GGUF files goes here, and not into the user's cache."""
    monkeypatch.setattr(
        "tokenlane.engine.weights.gguf.folder.user_cache_path", lambda *_, **__: tmp_path
    )

import secrets

import pytest

from support.models import SMOL, THINKING_TEMPLATE, served, variant
from support.postgres import postgres, sql
from support.servers import in_thread, launched
from support.steered import EXECUTOR


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """`tokenlane serve` with SmolLM2-135M."""
    exact = ("--set", "executor.dtype=float32")  # to compare with transformers in fp32
    with launched(tmp_path_factory.mktemp("real"), SMOL, *exact) as server:
        yield server


@pytest.fixture(scope="session")
def thinking_model(smol):
    """Its markers are special tokens, which the detokenizer would otherwise skip."""
    info = variant(
        smol, THINKING_TEMPLATE, special=["<think>", "</think>", "<tool_call>", "</tool_call>"]
    )
    return served(info, name="m", executor=EXECUTOR)


@pytest.fixture(scope="session")
def scripted_server(thinking_model):
    with in_thread(thinking_model) as server:
        yield server


@pytest.fixture
def scripted(scripted_server):
    scripted_server.executor.reset()
    return scripted_server


@pytest.fixture(scope="session")
def cluster():
    with postgres() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    """Of an empty store."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/new folder/store.db"
    cluster, name = request.getfixturevalue("cluster"), f"test_{secrets.token_hex(4)}"
    sql(cluster.format("postgres"), f"CREATE DATABASE {name}")
    return cluster.format(name)


@pytest.fixture
def serve(thinking_model, url):
    """Starts servers that share that store."""
    thinking_model.executor.reset()
    return lambda **store: in_thread(thinking_model, store={"url": url, **store})

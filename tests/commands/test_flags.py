"""Flags, on top of the deployment file."""

import pytest

from tokenlane import ConfigError
from tokenlane.cli import _parser
from tokenlane.commands.flags import deployment_of

FILE = """
server: {port: 1, api_keys: [filed], limits: {queue: 5}}
models:
  - {source: a/near, executor: {threads: 2}}
  - {source: a/far, executor: {kind: vllm}}
"""


@pytest.fixture
def serve(tmp_path):
    (file := tmp_path / "d.yaml").write_text(FILE)

    def deployment(line):
        return deployment_of(_parser().parse_args(["serve", *line.format(file=file).split(" ")]))

    return deployment


def test_the_flags_of_other_servers(serve):
    found = serve("--api-key 007 a/b --served-model-name 7 --max-model-len 512 --device cpu")
    (model,) = found.models
    assert (model.source, model.name, model.context_length) == ("a/b", "7", 512)
    assert (model.executor, found.server.api_keys) == ({"device": "cpu"}, ["007"])


def test_flags_win_over_the_file_and_keep_the_rest(serve):
    found = serve("-c {file} --port 0 --device cpu --api-key a --api-key b --set server.port=2")
    assert (found.server.port, found.server.limits.queue) == (0, 5)
    assert found.server.api_keys == ["filed", "a", "b"]
    assert [x.executor for x in found.models] == [{"threads": 2, "device": "cpu"}, {"kind": "vllm"}]
    (picked,) = serve("-c {file} a/far --served-model-name x --set models[1].images=no").models
    assert (picked.source, picked.name, picked.images) == ("a/far", "x", False)


def test_set_reads_a_value_as_its_key_needs(serve):
    assignments = [
        "server.inspect=false", "server.cors_origins=[a,b]", "server.cors_origins.2=*", "name=007",
        "store.url=sqlite:////tmp/a=b.db", "executor.weights=int8", "models.0.executor.threads=3",
        "input.completion=[raw_prompt,tokenize]",
    ]  # fmt: skip
    found = serve(" --set ".join(["a/b", *assignments]))
    assert (found.server.inspect, found.server.cors_origins) == (False, ["a", "b", "*"])
    assert found.store.url.endswith(".db")
    (model,) = found.models
    assert (model.name, model.executor) == ("007", {"weights": "int8", "threads": 3})
    assert model.input.completion == ["raw_prompt", "tokenize"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("a/b --set server.prot=1", r"--set server.prot: .*no such key \(did you mean `port`"),
        ("a/b --set server.port=high", "--set server.port: Expected `int`"),
        ("a/b --set server.port", "takes key.path=value"),
        ("a/b --set models.3.name=x", "`3` is no place in a list of 1"),
        ("a/b --set store.max_size=lots", "store.max_size"),
        ("a/b --set server.workers=2", "needs remote executors"),
        ("a/b --max-model-len 1", "--max-model-len: Expected `int` >= 2"),
        ("a/b --api-key=", "--api-key: Expected"),
        ("a/b --api-key=sécret", "^--api-key: [^é]*$"),
        ("-c {file} --served-model-name x", "two models are called `x`"),
    ],
)
def test_a_bad_flag_is_named(serve, line, said):
    with pytest.raises(ConfigError, match=said):
        serve(line)

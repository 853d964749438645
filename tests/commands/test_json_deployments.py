"""A deployment file or a `--set` value that is written as JSON means what JSON says."""

import json

import pytest

from tokenlane.deployment import Deployment
from tokenlane.overrides import Override
from tokenlane.pipeline.errors import ConfigError
from tokenlane.yaml_file import read_yaml

OPTIONS = {"text": "Ahoy 😀\t\x7f\x85\u2028 /", "😀": [1e-05, 1e22, "1e5"]}
MODEL = {"source": "a", "name": "⛵😀", "input": {"chat": [{"step": OPTIONS}]}}


@pytest.fixture
def read(tmp_path):
    def reading(text):
        (tmp_path / "d.json").write_text(text, encoding="utf-8")
        return read_yaml(tmp_path / "d.json", Deployment)

    return reading


@pytest.mark.parametrize(
    "style", [{}, {"indent": "\t"}, {"ensure_ascii": False}, {"separators": (",\t", ":")}]
)
def test_a_file_in_json(read, style):
    (model,) = read(json.dumps({"models": [MODEL]}, **style)).models
    assert (model.name, model.input.chat) == ("⛵😀", [{"step": OPTIONS}])


def test_variables_in_json_and_pairs_in_yaml(read, monkeypatch):
    monkeypatch.setenv("PORT", "9000")
    assert read('{\n\t"server": {"port": ${PORT}}}').server.port == 9000
    assert read('models: [{source: "\\ud83d\\ude00"}]').models[0].source == "😀"


@pytest.mark.parametrize("value", ["\\ud83d", "\\ude00\\ud83d", "${BYTE}"])
def test_half_a_character_is_refused_with_its_place(read, monkeypatch, value):
    monkeypatch.setenv("BYTE", "\udcff")
    with pytest.raises(ConfigError, match=r"line 2, `models\[0\].source`: .*surrogate"):
        read(f'{{"models":\n[{{"source": "{value}"}}]}}')


def test_set(read):
    def model(assignment):
        return Override.parse(assignment).apply(read("models: [{source: a}]")).models[0]

    assert model('models.0.name="\\ud83d\\ude00"').name == "😀"
    assert model("models.0=" + json.dumps(MODEL, indent="\t")).input.chat == [{"step": OPTIONS}]
    for value in ('"\\ud83d"', "\udcff"):
        with pytest.raises(ConfigError, match=r"--set models\.0\.name: .*surrogate"):
            model(f"models.0.name={value}")

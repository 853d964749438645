"""The command line and the deployment file."""

import io
import json
import socket
import subprocess
import sys

import openai
import psutil
import pytest
from transformers import AutoTokenizer

from support.conversations import TIDE, user
from support.engines import TINY, save_tiny
from support.made_up import FAMILIES
from support.models import SMOL
from support.paths import ROOT
from support.servers import launched, wait_for
from tokenlane.cli import main
from tokenlane.deployment import load_deployment
from tokenlane.model_files import load_model_info
from tokenlane.wiring import build_model

CONFIGS = sorted((ROOT / "configs").glob("*.yaml"))


@pytest.fixture
def tiny(smol, tmp_path):
    """A model folder with random weights and a real tokenizer."""
    save_tiny(tmp_path / "tiny", "llama", base=TINY | {"vocab_size": smol.vocab_size})
    AutoTokenizer.from_pretrained(smol.folder).save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


def run(monkeypatch, capsys, *arguments, lines=()):
    data = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data.encode())))
    assert main(arguments) == 0
    return capsys.readouterr().out


def test_check(monkeypatch, capsys, smol):
    (report,) = json.loads(run(monkeypatch, capsys, "check", str(smol.folder), "--json"))["models"]
    assert "describe_tools" in report["input"]["chat"]
    assert report["after_input"] == ["constrain"]
    assert report["output"] == ["detokenize", "split_reasoning", "parse_tools", "stop_strings"]
    assert (report["tool_format"], report["reasoning_format"]) == ("hermes", None)
    assert "the template drops them" in run(monkeypatch, capsys, "check", str(smol.folder))


def test_render_goes_on_after_a_bad_line(monkeypatch, capsys, smol, tmp_path):
    (template := tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n!")
    lines = ["{", "", {"model": "any", "messages": [user("a\u2028")]}]
    output = run(
        monkeypatch,
        capsys,
        "render",
        str(smol.folder),
        "--chat-template",
        str(template),
        lines=lines,
    )
    bad, good = map(json.loads, output.splitlines())
    assert "JSON" in bad["error"]["message"]
    assert good == {"prompt": "a\u2028\n!", "token_ids": smol.tokenizer.encode("a\u2028\n!").ids}


@pytest.mark.parametrize("command", ["render", "parse"])
def test_strict_fails_with_a_line_but_answers_all(monkeypatch, capsys, smol, command):
    arguments = [command, "--strict", *[str(smol.folder)] * (command == "render")]
    good = json.dumps({"messages": [user("a")], "output": "a"})
    assert run(monkeypatch, capsys, *arguments, lines=[good, ""])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"\n{{\n{good}".encode())))
    assert main(arguments) == 1
    output, errors = capsys.readouterr()
    assert (len(output.splitlines()), errors) == (2, "tokenlane: line 2 failed\n")


def test_check_needs_no_torch_and_leaves_transformers_whole_for_plugins(smol):
    program = f"""
import sys
from tokenlane.cli import main
assert main(["check", {str(smol.folder)!r}]) == 0
assert not {{"torch", "transformers", "sqlalchemy"}} & set(sys.modules)
import transformers
assert transformers.is_torch_available()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_parse_uses_the_formats_of_a_models_template(tmp_path):
    (template := tmp_path / "chat.jinja").write_text(FAMILIES["keys_as_tags"])
    output = "<mull>Hm.</mull><do><tool>lookup_tide</tool><with><days>3</days></with></do>"
    cases = [{"output": output, "tools": [TIDE]} | x for x in ({}, {"tool_format": "none"})]
    command = [sys.executable, "-m", "tokenlane", "parse", SMOL, "--chat-template", template]
    lines = "\n".join(map(json.dumps, cases))
    done = subprocess.run(command, input=lines, capture_output=True, text=True, check=True)
    found, named = map(json.loads, done.stdout.splitlines())
    assert (found["reasoning"], found["content"]) == ("Hm.", None)
    assert found["tool_calls"] == [{"name": "lookup_tide", "arguments": '{"days": 3}'}]
    assert (named["reasoning"], named["tool_calls"]) == ("Hm.", [])


def test_parse_and_help_do_not_import_torch():
    program = (
        "import sys; from tokenlane.cli import main; main(['parse']); "
        "assert 'torch' not in sys.modules"
    )
    cases = [
        {"output": ["<thi", "nk>a</think>b"], "reasoning_format": "think"},
        {"output": "", "tool_format": "x"},
    ]
    lines = "\n".join(map(json.dumps, cases))
    done = subprocess.run(
        [sys.executable, "-c", program], input=lines, capture_output=True, text=True, check=True
    )
    good, bad = map(json.loads, done.stdout.splitlines())
    assert good == {"reasoning": "a", "content": "b", "tool_calls": [], "finish_reason": "stop"}
    assert "unknown name `x`" in bad["error"]["message"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("input: {chat: [tokenize, chat_template]}", "`chat_template` must come before `tokenize`"),
        ("input: {chat: [chat_template]}", "needs one tokenize step"),
        ("input: {chat: [raw_prompt, tokenize]}", "cannot be used in a chat chain"),
        ("input: {chat: [chat_templat, tokenize]}", "did you mean `chat_template`"),
        ("input: {chat: ['no.such:Thing']}", "cannot be imported"),
        ("input: {completion: [{raw_prompt: {fim: a}}, tokenize]}", "no option `fim`"),
        ("output: [tokenize]", "is no OutputProcessor"),
        ("output: [stop_strings, detokenize]", "`detokenize` must come before"),
        ("output: [detokenize, {parse_tools: {format: think}}]", "not a tool format"),
        ("executor: {device: tpu}", "`device` must be"),
        ("executor: {kv_cache_memory: lots}", "such as `2GiB`"),
        ("context_length: 99999", "the model's own is 8192"),
        ("chat_template: missing.jinja", "missing.jinja"),
        ("nme: a", "line 3, `models[0].nme`: there is no such key (did you mean `name`?)"),
        ("name: [", "line 3"),
    ],
)
def test_a_faulty_deployment_is_refused_in_words(capsys, smol, tmp_path, keys, message):
    (file := tmp_path / "d.yaml").write_text(f"models:\n- source: {smol.folder}\n  {keys}")
    assert main(["check", "-c", str(file)]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.name)
def test_example_deployments_load(file):
    for entry in load_deployment(file).models:
        assert build_model(entry, load_model_info(entry.source, entry.chat_template)).name


def test_defaults_come_from_the_models_files(tiny):
    settings = {"eos_token_id": [7, 8], "temperature": 0.6, "top_k": 20, "top_p": None}
    (tiny / "generation_config.json").write_text(json.dumps(settings))
    (tiny / "chat_template.jinja").unlink()
    (tiny / "chat_template.json").write_text('{"chat_template": "old"}')
    info = load_model_info(str(tiny))
    assert (info.end_token_ids, info.chat_templates) == ({2, 7, 8}, {"default": "old"})
    defaults = info.sampling_defaults
    assert (defaults.temperature, defaults.top_k, defaults.top_p) == (0.6, 20, 1.0)


def test_a_taken_port_is_reported_first(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", SMOL, "--port", str(taken.getsockname()[1])]) == 1
    assert "already in use" in capsys.readouterr().err


def test_two_models_one_dies_and_no_process_lingers(tiny, tmp_path):
    (tmp_path / "d.yaml").write_text(
        "models: [{source: tiny, name: a}, {source: tiny, name: b, context_length: 99}]"
    )
    with launched(tmp_path, "-c", "d.yaml") as server:
        first, second = sorted(
            psutil.Process(server.process.pid).children(), key=lambda p: p.create_time()
        )
        stream = server.client.completions.create(
            model="a", prompt="a", n=100, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        first.kill()
        with pytest.raises(openai.APIError, match="not running"):
            list(stream)
        assert server.http.get("/health").status_code == 503
        assert server.client.completions.create(
            model="b", prompt="a", max_tokens=2
        ).usage.completion_tokens
        server.process.kill()
        wait_for(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)

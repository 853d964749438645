"""Templates that go by a name."""

import json

import pytest

from support.conversations import TIDE, assistant, system, tool_loop, user
from support.models import SMOL, prepare, render, served, variant
from support.pieces import AS_LLAMA, save_pieces
from support.servers import in_thread
from support.steered import EXECUTOR
from tokenlane import ConfigError
from tokenlane.deployment import load_deployment
from tokenlane.model_files import load_model_info
from tokenlane.named_templates import NAMES, with_named_template

HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n".format
PROMPTS = {
    "chatml": "<s><|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n"
    "<|im_start|>assistant\nA<|im_end|>\n<|im_start|>user\nR<|im_end|>\n<|im_start|>assistant\n",
    "llama-2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST] A </s><s>[INST] R [/INST]",
    "llama-3": f"<s>{HEADER('system')}S<|eot_id|>{HEADER('user')}Q<|eot_id|>"
    f"{HEADER('assistant')}A<|eot_id|>{HEADER('user')}R<|eot_id|>{HEADER('assistant')}",
    "mistral": "<s>[INST] S\n\nQ [/INST] A</s>[INST] R [/INST]",
    "vicuna": "<s>S USER: Q ASSISTANT: A</s>USER: R ASSISTANT:",
    "alpaca": "<s>S\n\n### Instruction:\nQ\n\n### Response:\nA</s>\n\n"
    "### Instruction:\nR\n\n### Response:\n",
}
ENDS = {
    "chatml": "<|im_end|>",
    "llama-2": " [INST]",
    "llama-3": "<|eot_id|>",
    "mistral": "</s>",
    "vicuna": "\nUSER:",
    "alpaca": "\n\n### Instruction:",
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    save_pieces(folder := tmp_path_factory.mktemp("base"), **AS_LLAMA)
    return load_model_info(str(folder))


@pytest.mark.parametrize("name", NAMES)
def test_the_prompt_is_the_familys(base, name):
    model = served(load_model_info(base.source, name))
    request = prepare(model, [system("S"), user("Q"), assistant("A"), user("R")])
    assert str(request.prompt) == PROMPTS[name]
    assert request.token_ids.count(1) == PROMPTS[name].count("<s>")
    for odd in ([system("S")], [assistant("S")], [user("Q"), user("R"), system("S")]):
        assert "S" in render(model, odd).replace("INST", "").replace("USER: ", "")


def test_no_bos_where_the_tokenizer_adds_none(smol):
    model = served(with_named_template(smol, "chatml"))
    assert render(model, [user("Q")]) == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("name", NAMES)
def test_a_reply_stops_where_its_turn_ends_in_text(smol, base, name):
    info = with_named_template(base if name == "chatml" else smol, name)
    call = json.dumps({"name": "lookup_tide", "arguments": {"harbor": "Osk"}})
    with in_thread(served(info, name="m", executor=EXECUTOR)) as server:
        chat = server.client.chat.completions.create
        server.executor.script = [script := f"Low{ENDS[name]} and on"]
        (choice,) = chat(model="m", messages=[user("Q")]).choices
        assert (choice.message.content, choice.finish_reason) == ("Low", "stop")
        raw = server.client.completions.create(model="m", prompt="Q", max_tokens=99)
        assert raw.choices[0].text.strip() == script
        server.executor.script = [f"<tool_call>\n{call}\n</tool_call>{ENDS[name]} and on"]
        (choice,) = chat(model="m", messages=tool_loop(), tools=[TIDE]).choices
        assert (choice.message.content, len(choice.message.tool_calls)) == (None, 1)
        prompt = info.vocabulary.decode(server.executor.requests[-1].token_ids)
        assert all(text in prompt for text in ("Look up the tide", call, "low tide"))


def test_an_end_of_turn_token_becomes_an_end_token(smol, tmp_path):
    info = with_named_template(variant(smol, special=["<|eot_id|>"]), "llama-3")
    assert info.tokenizer.token_to_id("<|eot_id|>") in info.end_token_ids
    assert "<|eot_id|>" not in info.end_strings
    own = save_pieces(tmp_path, **AS_LLAMA, user_defined_symbols=["<|im_start|>", "<|im_end|>"])
    info, end = load_model_info(str(tmp_path), "chatml"), own.piece_to_id("<|im_end|>")
    assert end in info.end_token_ids
    assert prepare(served(info), [user("<|im_end|>")]).token_ids.count(end) == 1


def test_a_file_of_that_name_wins(tmp_path, monkeypatch):
    (file := tmp_path / "deployment.yaml").write_text(
        f"models: [{{source: {SMOL}, chat_template: mistral}}]"
    )
    assert load_deployment(file).models[0].chat_template == "mistral"
    (tmp_path / "mistral").write_text("Mine")
    assert load_deployment(file).models[0].chat_template == str(tmp_path / "mistral")
    monkeypatch.chdir(tmp_path)
    assert load_model_info(SMOL, "mistral").chat_templates == {"default": "Mine"}
    (tmp_path / "vicuna").mkdir()  # such as the model's own folder
    assert "USER:" in load_model_info(SMOL, "vicuna").chat_templates["default"]


def test_a_wrong_name_lists_the_right_ones():
    with pytest.raises(ConfigError, match=r"llama3: .*`chatml`, `llama-2`, `llama-3`"):
        load_model_info(SMOL, "llama3")

"""Reasoning, tool calls, failures and hang-ups, over a scripted executor."""

import json

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.conversations import TIDE, user
from support.servers import in_thread, wait_for
from support.steered import HANG
from tokenlane.pipeline.errors import ServerError

CALL = '<tool_call>\n{"name": "lookup_tide", "arguments": {"harbor": "Osk 😀"}}\n</tool_call>'
BODY = {"model": "m", "messages": [user("Hi")]}


@pytest.fixture(params=["whole", "stream"])
def ask(request, scripted):
    """The SDK's own view of a reply, which must be the same either way."""

    def asking(script, **fields):
        scripted.executor.script = [script]
        create = scripted.client.chat.completions.create
        if request.param == "whole":
            reply = create(**BODY, extra_body=fields)
            ChatCompletion.model_validate(reply.to_dict(), strict=True)
        else:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in create(
                **BODY, stream=True, stream_options={"include_usage": True}, extra_body=fields
            ):
                ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        return reply.choices[0], reply.choices[0].message.to_dict(), reply.usage

    return asking


def deltas(server, script, **fields):
    server.executor.script = [script]
    chunks = server.client.chat.completions.create(**BODY, stream=True, extra_body=fields)
    return [chunk.choices[0].delta.to_dict() for chunk in chunks]


@pytest.mark.parametrize("tokens_per_step", [1, 100])
def test_reasoning_text_and_calls(ask, scripted, tokens_per_step):
    scripted.executor.tokens_per_step = tokens_per_step
    choice, message, usage = ask(
        f"<think>\nLook it up\n</think>\n\nSure.\n{CALL}\n{CALL}", tools=[TIDE]
    )
    assert message["reasoning"] == message["reasoning_content"] == "Look it up"
    assert (message["content"], choice.finish_reason) == ("Sure.", "tool_calls")
    first, second = choice.message.tool_calls
    assert first.id != second.id
    assert json.loads(second.function.arguments) == {"harbor": "Osk 😀"}
    assert usage.completion_tokens_details.reasoning_tokens == 9


def test_a_call_names_itself_once_and_streams_its_arguments(scripted):
    pieces = [
        d["tool_calls"][0] for d in deltas(scripted, CALL * 2, tools=[TIDE]) if "tool_calls" in d
    ]
    assert [piece["index"] for piece in pieces if "id" in piece] == [0, 1]
    later = [piece for piece in pieces if "id" not in piece]
    assert len(later) > 6
    assert all(
        p.keys() == {"index", "function"} and p["function"].keys() == {"arguments"} for p in later
    )


def test_a_cut_call_finishes_with_length(ask):
    assert ask(CALL, tools=[TIDE], max_tokens=22)[0].finish_reason == "length"


@pytest.mark.parametrize("fields", [{}, {"tools": [TIDE], "tool_choice": "none"}])
def test_without_callable_tools_a_call_is_text(ask, fields):
    choice, message, _ = ask(CALL, **fields)
    assert (message["content"], choice.finish_reason) == (CALL, "stop")


def test_parallel_calls_can_be_forbidden(ask):
    choice, message, _ = ask(f"{CALL}\n{CALL}", tools=[TIDE], parallel_tool_calls=False)
    assert (len(message["tool_calls"]), choice.finish_reason) == (1, "tool_calls")


def test_stop_strings_apply_to_the_answer_alone(ask, scripted):
    choice, message, _ = ask("<think>Total: 3</think>It is. Total: 3", stop="Total:")
    assert (message["reasoning"], message["content"]) == ("Total: 3", "It is. ")
    assert (choice.finish_reason, scripted.executor.aborts) == ("stop", 1)


def test_the_prompt_decides_what_is_reasoning(ask):
    assert ask("a</think>b", chat_template_kwargs={"opened": True})[1]["reasoning"] == "a"
    assert ask("a</think>b")[1]["content"] == "a</think>b"
    assert ask("<think>a</think>b", reasoning_effort="none")[1]["content"] == "<think>a</think>b"


def test_reasoning_options(ask, scripted):
    output = "<think>\nOne two three\n</think>\n\nFour"
    assert ask(output, separate_reasoning=False)[1]["content"] == output
    _, message, usage = ask(output, include_reasoning=False)
    assert "reasoning" not in message
    assert usage.completion_tokens_details.reasoning_tokens
    sent = deltas(scripted, output, stream_reasoning=False)
    assert [delta["reasoning"] for delta in sent if "reasoning" in delta] == ["One two three"]


def test_logprobs_are_those_of_the_content(ask):
    choice, message, _ = ask(f"<think>a</think>\n\nOne <two\n{CALL}", tools=[TIDE], logprobs=True)
    assert "".join(entry.token for entry in choice.logprobs.content) == message["content"]


def test_one_reasoning_field(thinking_model):
    with in_thread(thinking_model, reasoning_field="reasoning") as server:
        assert {"reasoning": "a"} in deltas(server, "<think>a</think>b")


def test_line_separators_do_not_break_the_stream(scripted):
    scripted.executor.script = ["a\u2028b\x85c"]
    with scripted.http.stream(
        "POST", "/v1/chat/completions", json=BODY | {"stream": True}
    ) as response:
        *lines, done = filter(None, response.iter_lines())
    choices = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    assert "".join(c["delta"].get("content", "") for c in choices) == "a\u2028b\x85c"
    assert done == "data: [DONE]"


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("error", [ServerError("It broke."), KeyError("secret")])
def test_a_failure_reaches_the_client(scripted, error, n):
    scripted.executor.script = ["So far", error]
    with pytest.raises(openai.InternalServerError) as whole:
        scripted.client.chat.completions.create(**BODY, n=n)
    stream = scripted.client.chat.completions.create(**BODY, n=n, stream=True)
    with pytest.raises(openai.APIError) as streamed:
        list(stream)
    assert whole.value.body == streamed.value.body
    assert "secret" not in str(whole.value)
    wait_for(lambda: scripted.executor.aborts == 2 * n)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("script", [[HANG], ["So far", HANG]])
def test_a_hang_up_aborts_each_choice(scripted, stream, script):
    scripted.executor.script = script
    with pytest.raises(httpx.ReadTimeout):
        scripted.http.post(
            "/v1/chat/completions", json=BODY | {"stream": stream, "n": 2}, timeout=0.5
        )
    wait_for(lambda: scripted.executor.aborts == 2)

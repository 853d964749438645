"""SmolLM3-3B, which reasons and calls tools, through the openai SDK."""

import json

import agents
import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from support.conversations import system, tool, user
from support.servers import launched

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM3-3B"
WEATHER = tool("get_weather", "Get the current weather in a city.", city={"type": "string"})
SCHEMA = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
SUM = {"type": "json_schema", "json_schema": {"name": "sum", "schema": SCHEMA}}
# Told only to be brief, and shown a schema, it writes an empty thought.
QUESTION = [system("Think it through first, in two sentences."), user("What is 7 + 4?")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with launched(tmp_path_factory.mktemp("smollm3"), MODEL) as running:
        yield running


@pytest.fixture(params=["whole", "stream"])
def ask(request, server):
    def asking(messages, **fields):
        fields |= {"model": MODEL, "messages": messages, "temperature": 0}
        if request.param == "whole":
            return server.client.chat.completions.create(**fields).choices[0]
        state = ChatCompletionStreamState()
        for chunk in server.client.chat.completions.create(**fields, stream=True):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    return asking


def test_a_two_turn_tool_loop(ask):
    messages, fields = (
        [user("What is the weather in Oslo?")],
        {"tools": [WEATHER], "reasoning_effort": "none"},
    )
    first = ask(messages, **fields, max_tokens=60)
    (call,) = first.message.tool_calls
    assert (first.finish_reason, json.loads(call.function.arguments)) == (
        "tool_calls",
        {"city": "Oslo"},
    )
    messages += [
        first.message.to_dict(),
        {"role": "tool", "tool_call_id": call.id, "content": "17 C, sunny"},
    ]
    second = ask(messages, **fields, max_tokens=60)
    assert not second.message.tool_calls
    assert "17" in second.message.content


def test_reasoning_is_separate(ask):
    message = ask(QUESTION, max_tokens=600).message
    assert message.reasoning_content and "11" in message.content
    assert "think>" not in message.reasoning_content + message.content


def test_a_schema_with_thinking_on(ask):
    choice = ask(QUESTION, response_format=SUM, max_tokens=600)
    assert choice.message.reasoning_content
    assert (choice.finish_reason, json.loads(choice.message.content)) == ("stop", {"sum": 11})


def test_a_thinking_budget(ask):
    """Cut off so early, the model may well be wrong, but not out of shape."""
    choice = ask(QUESTION, response_format=SUM, extra_body={"thinking_token_budget": 8})
    assert 0 < len(choice.message.reasoning_content.split()) <= 8
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_a_schema_with_thinking_off(ask):
    message = ask(QUESTION, response_format=SUM, reasoning_effort="none").message
    assert (getattr(message, "reasoning", None), json.loads(message.content)) == (None, {"sum": 11})


def test_a_schema_with_too_few_tokens_to_finish_thinking(ask):
    choice = ask(QUESTION, response_format=SUM, max_completion_tokens=8)
    assert choice.message.reasoning_content and not choice.message.content
    assert choice.finish_reason == "length"


def test_the_agents_sdk_over_responses(server):
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "17 C, sunny"

    client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none")
    agent = agents.Agent(
        name="forecaster",
        model=agents.OpenAIResponsesModel(MODEL, client),
        tools=[agents.function_tool(get_weather)],
        model_settings=agents.ModelSettings(
            temperature=0, max_tokens=80, reasoning={"effort": "none"}
        ),
    )
    run = agents.Runner.run_sync(
        agent, "What is the weather in Oslo?", run_config=agents.RunConfig(tracing_disabled=True)
    )
    assert (asked, "17" in run.final_output) == (["Oslo"], True)

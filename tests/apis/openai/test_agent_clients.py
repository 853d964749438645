"""Two-turn tool loops with real client packages, on both APIs, whole and streamed."""

import asyncio

import agents
import openai
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from support.responses import last_prompt

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
QUESTION, ANSWER = "Weather in Oslo?", "It is sunny."
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def get_weather(city: str) -> str:
    """Get the weather."""
    return f"sunny in {city}"


async def with_openai(client, responses, stream):
    function = {
        "name": "get_weather",
        "parameters": PARAMETERS | {"additionalProperties": False},
        "strict": True,
    }
    history = [{"role": "user", "content": QUESTION}]
    for _ in range(2):
        if responses:
            fields = {"model": "m", "input": history, "tools": [{"type": "function", **function}]}
            if stream:
                async with client.responses.stream(**fields) as events:
                    reply = await events.get_final_response()
            else:
                reply = await client.responses.parse(**fields)
            text, history = reply.output_text, history + reply.output
            for call in (item for item in reply.output if item.type == "function_call"):
                output = get_weather(**call.parsed_arguments)
                history.append(
                    {"type": "function_call_output", "call_id": call.call_id, "output": output}
                )
        else:
            fields = {
                "model": "m",
                "messages": history,
                "tools": [{"type": "function", "function": function}],
            }
            if stream:
                async with client.chat.completions.stream(**fields) as events:
                    message = (await events.get_final_completion()).choices[0].message
            else:
                message = (await client.chat.completions.parse(**fields)).choices[0].message
            text, history = message.content, [*history, message]
            for call in message.tool_calls or ():
                output = get_weather(**call.function.parsed_arguments)
                history.append({"role": "tool", "tool_call_id": call.id, "content": output})
    return text


async def with_agents(client, responses, stream):
    model = (agents.OpenAIResponsesModel if responses else agents.OpenAIChatCompletionsModel)(
        "m", client
    )
    agent = agents.Agent(
        name="a", instructions="Be brief.", model=model, tools=[agents.function_tool(get_weather)]
    )
    config = agents.RunConfig(tracing_disabled=True)
    if not stream:
        return (await agents.Runner.run(agent, QUESTION, run_config=config)).final_output
    run = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def with_langchain(client, responses, stream):
    model = ChatOpenAI(
        model="m", base_url=str(client.base_url), api_key="none", use_responses_api=responses
    )
    bound, history = model.bind_tools([get_weather]), [HumanMessage(QUESTION)]
    for _ in range(2):
        first, *rest = bound.stream(history) if stream else [bound.invoke(history)]
        history.append(message := sum(rest, first))
        history += [
            ToolMessage(get_weather(**c["args"]), tool_call_id=c["id"]) for c in message.tool_calls
        ]
    return message.text


async def with_pydantic_ai(client, responses, stream):
    kind = OpenAIResponsesModel if responses else OpenAIChatModel
    agent = pydantic_ai.Agent(
        kind("m", provider=OpenAIProvider(openai_client=client)), tools=[get_weather]
    )
    if not stream:
        return (await agent.run(QUESTION)).output
    async with agent.run_stream(QUESTION) as run:
        return await run.get_output()


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
@pytest.mark.parametrize("run", [with_openai, with_agents, with_langchain, with_pydantic_ai])
def test_a_tool_loop(scripted, run, responses, stream):
    scripted.executor.earlier_scripts = [[f"<think>I need the tool.</think>{CALL}"]]
    scripted.executor.script = [f"<think>Now I know.</think>{ANSWER}"]

    async def session():
        async with openai.AsyncOpenAI(base_url=f"{scripted.url}/v1", api_key="none") as client:
            return await run(client, responses, stream)

    assert asyncio.run(session()) == ANSWER
    assert f"{CALL}<|im_end|>\n<|im_start|>tool\nsunny in Oslo" in last_prompt(scripted)
    assert "I need the tool." in last_prompt(scripted) or not responses

"""Long replies are written in slices, and are the same as short ones would be."""

import asyncio
import dataclasses

import pytest
from msgspec.structs import replace

from support.models import served
from support.servers import in_thread
from tokenlane import Completion, InputRequest, Logprobs, Token
from tokenlane.apis.http import replies
from tokenlane.pipeline import pacing
from tokenlane.pipeline.vocabulary import Vocabulary
from tokenlane.testing import ScriptedExecutor

TEXT = " word" * 300
HELLO = [{"role": "user", "content": "Hello"}]


class Scoring(ScriptedExecutor):
    """Also scores prompts and labels, embeds, and notes each request's priority."""

    priorities = []

    @property
    def capabilities(self):
        return replace(super().capabilities, prompt_logprobs=True)

    async def submit(self, request):
        self.priorities.append(request.share.priority)
        steps = await super().submit(request)
        given = [await steps.next()]
        while not given[-1].finish_reason:
            given.append(await steps.next())
        if request.prompt_logprobs is not None:
            first, *rest = request.token_ids
            scored = [Token(x, Logprobs(-2.0, 2, ((7, -0.5),))) for x in rest]
            given[0] = replace(given[0], prompt_logprobs=(Token(first), *scored))
        return Ready(given)

    async def encode(self, requests):
        self.priorities += (request.share.priority for request in requests)
        return [bytes(4)] * len(requests)


class Ready:
    def __init__(self, steps):
        self.steps = iter(steps)

    async def next(self):
        return next(self.steps)

    def close(self):
        pass


@pytest.fixture(scope="module")
def server(smol):
    executor = {"kind": f"{__name__}:Scoring", "reply": TEXT}
    models = [
        served(smol, name="m", executor=executor),
        served(smol, name="wrapped", executor=executor, middleware=["support.middleware:PassOn"]),
        *(
            served(
                dataclasses.replace(smol, task=task, labels=("a",)), name=task, executor=executor
            )
            for task in ("embed", "rerank", "classify")
        ),
    ]
    with in_thread(*models, limits={"json_values": 1000}) as running:
        yield running


@pytest.mark.parametrize("model", ["m", "wrapped"])
def test_a_prompt_is_spelled_once_for_all_its_choices(server, monkeypatch, model):
    spelled, pieces = [], Vocabulary.iter_pieces
    monkeypatch.setattr(
        Vocabulary, "iter_pieces", lambda self, ids: spelled.append(ids) or pieces(self, ids)
    )
    prompts = [TEXT, " one" * 100]
    reply = server.client.completions.create(
        model=model, prompt=prompts, echo=True, n=5, max_tokens=1, logprobs=1
    )
    assert len(spelled) == 2
    assert [x.text for x in reply.choices] == [f"{x} word" for x in prompts for _ in range(5)]
    assert ["".join(x.logprobs.tokens) for x in reply.choices] == [x.text for x in reply.choices]


def test_a_long_completion_is_the_same_whole_and_streamed(server, monkeypatch):
    monkeypatch.setattr(replies, "_CHUNK_BYTES", 1000)
    asked = {"model": "m", "prompt": TEXT, "echo": True, "logprobs": 1, "max_tokens": 300}
    raw = server.client.completions.with_raw_response.create(**asked)
    assert "content-length" not in raw.headers
    (whole,) = raw.parse().choices
    assert whole.text == TEXT * 2
    assert whole.logprobs.text_offset == list(range(0, 3000, 5))
    assert whole.logprobs.token_logprobs == [None, *[-2.0] * 299, *[-1.0] * 300]
    chunks = [x.choices[0] for x in server.client.completions.create(**asked, stream=True)]
    for name, values in whole.logprobs:
        assert [x for chunk in chunks for x in getattr(chunk.logprobs, name)] == values


def test_a_long_chat_and_response_have_every_logprob(server):
    chat = server.client.chat.completions.create(
        model="m", messages=HELLO, logprobs=True, extra_body={"prompt_logprobs": 1}
    )
    assert chat.choices[0].message.content == TEXT
    assert [x.token for x in chat.choices[0].logprobs.content] == [" word"] * 300
    assert len(chat.prompt_logprobs) == chat.usage.prompt_tokens
    made = server.client.responses.create(
        model="m", input="Hello", include=["message.output_text.logprobs"]
    )
    assert [x.token for x in made.output[0].content[0].logprobs] == [" word"] * 300
    assert server.client.responses.retrieve(made.id).output == made.output


def test_the_loop_comes_round_while_steps_are_waiting(smol, monkeypatch):
    model = served(smol, name="m", executor={"kind": f"{__name__}:Scoring", "reply": TEXT})
    steps, rounds = [], set()
    monkeypatch.setattr(pacing, "perf_counter", lambda: 1 + len(steps) / 1000)
    monkeypatch.setattr(pacing, "_thread", pacing._ThreadState())

    async def main():
        reply = await model.generate([InputRequest(payload=Completion(prompt="a"))])
        async for step in reply.events():
            steps.append(step)
            asyncio.get_running_loop().call_soon(lambda: rounds.add(len(steps)))

    asyncio.run(main())
    assert len(rounds) > len(steps) / 20 > 10


def test_behind_middleware_a_body_counts_once_for_each_choice(server):
    body = {"messages": HELLO, "max_tokens": 1, "unknown": [[]] * 300}

    def ask(model, n):
        return server.http.post("/v1/chat/completions", json=body | {"model": model, "n": n})

    assert ask("m", 4).status_code == ask("wrapped", 3).status_code == 200
    assert "`limits.json_values`" in ask("wrapped", 4).json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("embeddings", {"model": "embed", "input": "a"}),
        ("rerank", {"model": "rerank", "query": "a", "documents": ["b"]}),
        ("classify", {"model": "classify", "input": "a"}),
        ("score", {"model": "m", "items": "a", "label_token_ids": [1]}),
        ("messages", {"model": "m", "messages": HELLO, "max_tokens": 1}),
    ],
)
def test_priority_reaches_the_executor(server, path, body):
    assert server.http.post(f"/v1/{path}", json=body | {"priority": -7}).status_code == 200
    assert Scoring.priorities.pop() == -7
    refused = server.http.post(f"/v1/{path}", json=body | {"priority": "high"})
    assert refused.status_code == 400
    assert "`priority`" in refused.text

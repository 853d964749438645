"""A worker's long messages are decoded a token at a time."""

import asyncio

import msgspec

from tokenlane import Logprobs, Step, Token
from tokenlane.engine.local.client import WorkerClient
from tokenlane.engine.local.executor import _Stream
from tokenlane.engine.local.messages import Outputs, frame
from tokenlane.engine.local.packed_steps import MessageDecoder, PackedStep

SCORED = Token(5, Logprobs(-1.0, 2, ((7, -0.5),) * 20))
LONG = Step((SCORED,), "length", 3, (Token(1), *[SCORED] * 2000), 4)
STEPS = [(0, LONG), (1, Step((Token(2),)))]


def test_reading_a_long_message_builds_none_of_a_prompts_logprobs():
    assert PackedStep.__struct_fields__ == Step.__struct_fields__
    (_, step), _ = MessageDecoder().decode(bytearray(msgspec.msgpack.encode(Outputs(STEPS)))).steps
    assert {type(each) for each in step.prompt_logprobs} == {msgspec.Raw}


def test_its_steps_arrive_whole():
    async def main():
        client = WorkerClient(None, print)
        client.healthy = True
        streams = [_Stream(client.open()[1], print) for _ in STEPS]
        client.data_received(frame(Outputs(STEPS)))
        return [await stream.next() for stream in streams]

    assert asyncio.run(main()) == [step for _, step in STEPS]

"""One `response.create`, between its socket and the route that answers it."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from tokenlane.apis.http.sockets import Socket
from tokenlane.apis.openai.responses.foreground import ForegroundEncoder
from tokenlane.apis.openai.responses.job import ResponseJob
from tokenlane.apis.openai.responses.socket.frames import CREATE, as_body
from tokenlane.apis.openai.responses.socket.memory import SocketMemory
from tokenlane.apis.openai.responses.socket.steering import (
    Steer,
    ends_a_sentence,
    required_input,
    with_steers,
)
from tokenlane.apis.openai.store import chains
from tokenlane.apis.openai.store.chains import ChainNode
from tokenlane.apis.openai.store.store import UNFINISHED
from tokenlane.pipeline.events import Event, Reasoning, Text
from tokenlane.pipeline.json_object import Json

SOCKET_TURN = "socket_turn"  # its name in the state of a frame's scope


@dataclass(eq=False)
class Turn:
    """It outlives its request as the lane's last, so it holds no model and no output."""

    socket: Socket
    memory: SocketMemory
    lane: str | None
    before: "Turn | None"  # the lane's last response, until this one has begun
    previous_id: str | None = None
    id: str | None = None  # once it has begun
    ended: bool = False
    settled: bool = False  # Its lane has dealt with the steering that came before its end.
    steerable: bool = False
    steers: list[Steer] = field(default_factory=list)  # accepted, and not yet applied
    required: list[Json] = field(default_factory=list)  # the results that it waits for
    settings: Json = field(default_factory=dict)  # for a successor, while it runs
    interrupt: Callable[[], None] | None = None  # while it generates
    _number: int = 0

    @property
    def inherited(self) -> list[Steer]:
        before = self.before
        return before.steers if before and before.id == self.previous_id else []

    def read(self, frame: Json) -> Json:
        """Its fields as a POST would have them, with what was said to steer the last response."""
        if isinstance(previous := frame.get("previous_response_id"), str):
            self.previous_id = previous
        fields = as_body(frame)
        if self.before:
            self.before.steerable = False  # It would be too late.
        if steers := self.inherited:
            fields["input"] = with_steers(fields.get("input", []), steers)
        self.settings = {name: value for name, value in frame.items() if name != "input"}
        return fields

    async def recall(self, response_id: str) -> list[ChainNode] | None:
        return await self.memory.recall(self.socket, response_id)

    def successor(self) -> Json:
        return self.settings | {"type": CREATE, "previous_response_id": self.id}

    async def deliver(self, job: ResponseJob, encoder: ForegroundEncoder) -> None:
        output = job.request.output
        free = not (output.must_call or output.format)  # Half of either is of no use.

        def stops(events: Sequence[Event]) -> bool:
            last = events[-1] if free and self.steers and events else None
            return isinstance(last, Text | Reasoning) and ends_a_sentence(last.text)

        self.steerable = job.body.generates and not (job.compacts or job.body.conversation)
        self.interrupt = encoder.interrupt
        try:
            async with aclosing(encoder.batches(stops)) as batches:
                async for events in batches:
                    response = encoder.response
                    if not self.id:
                        await self._begin(response["id"])
                    if response["status"] not in UNFINISHED and not job.body.store:
                        await self._remember(job, response)
                    for event in events:
                        await self.send(event)
        finally:
            self.interrupt = None
        self.ended, self.required = True, required_input(encoder.response["output"])

    async def send(self, event: Json) -> None:
        """Numbered here, since the events of steering fall among those of the response."""
        number, self._number = self._number, self._number + 1
        await self.socket.send(on_lane(event | {"sequence_number": number}, self.lane))

    async def drop_steers(self, code: str, message: str) -> None:
        steers, self.steers = self.steers, []
        for steer in steers:
            await self.send(steer.failed(code, message))

    async def _begin(self, response_id: str) -> None:
        self.inherited.clear()
        if before := self.before:
            await before.drop_steers("response_not_active", "The lane went on without it.")
        self.id, self.before = response_id, None

    async def _remember(self, job: ResponseJob, response: Json) -> None:
        chain = await asyncio.to_thread(
            chains.extend, job.inputs, response["output"], job.owner, generated=True
        )
        most = self.socket.limits.socket_bytes()
        await self.memory.keep(self.socket, self.lane, response["id"], chain, most)


def on_lane(event: Json, lane: str | None) -> Json:
    return event | {"stream_id": lane} if lane else event

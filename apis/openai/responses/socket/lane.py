"""The frames of one `stream_id`, which are answered in order."""

import asyncio
from collections import deque

import msgspec
from websockets.frames import CloseCode

from tokenlane.apis.http.context import shutting_down
from tokenlane.apis.http.sockets import Socket
from tokenlane.apis.openai.responses.socket.memory import SocketMemory
from tokenlane.apis.openai.responses.socket.turn import SOCKET_TURN, Turn, on_lane
from tokenlane.pipeline.errors import RequestError


class Lane:
    """Each frame gets exactly one final event, since a client takes the next for the next one's."""

    def __init__(self, socket: Socket, memory: SocketMemory, name: str | None) -> None:
        self._socket, self._memory, self._name = socket, memory, name
        self.waiting: deque[bytes] = deque()
        self.work: asyncio.Task[None] | None = None
        self._turn: Turn | None = None

    @property
    def response(self) -> Turn | None:
        """The last that has begun."""
        return self._turn if not self._turn or self._turn.id else self._turn.before

    @property
    def held_bytes(self) -> int:
        steers = self.response.steers if self.response else []
        return sum(map(len, self.waiting)) + sum(steer.size for steer in steers)

    def add(self, frame: bytes, tasks: asyncio.TaskGroup) -> None:
        if self.work:
            self.waiting.append(frame)
        else:
            self.work = tasks.create_task(self._run(frame))

    async def _run(self, frame: bytes | None) -> None:
        try:
            while frame is not None and not self._socket.closed:
                successor = await self._answer(frame, asked=True)
                while successor and not self._socket.closed:
                    successor = await self._answer(successor, asked=False)
                await asyncio.sleep(0)  # A refusal may never have waited for anything.
                frame = self.waiting.popleft() if self.waiting else None
        finally:
            self.work = None

    async def _answer(self, frame: bytes, *, asked: bool) -> bytes | None:
        """Returns the frame of a successor, if the response was steered and can go on."""
        socket = self._socket
        turn = self._turn = Turn(socket, self._memory, self._name, self.response)
        failure = (
            shutting_down()
            if socket.admission.draining
            else await socket.request(frame, {SOCKET_TURN: turn})
        )
        successor, turn.settings = turn.successor(), {}
        if failure and not turn.ended:
            await self._fail(turn, failure, asked=asked)
        elif turn.steers and not turn.required:
            return await asyncio.to_thread(msgspec.json.encode, successor)
        turn.settled = True
        for steer in list(turn.steers):
            await turn.send(steer.pending(turn.required))
        return None

    async def _fail(self, turn: Turn, failure: RequestError, *, asked: bool) -> None:
        socket, before = self._socket, turn.before
        turn.ended = True
        if turn.previous_id and asked:  # The specification asks for this.
            self._memory.forget(socket, self._name, turn.previous_id)
        error = socket.context.dialect.socket_error(failure)
        if turn.id:
            await turn.send(error)
            await turn.drop_steers("response_not_active", "The response has failed.")
        elif asked:
            await socket.send(on_lane(error, self._name))
        if before and (turn.inherited or not asked):
            await before.drop_steers("successor_creation_failed", str(failure))
        if failure.code == "invalid_api_key":
            await socket.close(CloseCode.POLICY_VIOLATION, "The API key is no longer valid.")

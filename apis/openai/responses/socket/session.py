"""A socket from its opening to its end: its lanes, steering, and the limits on what waits."""

import asyncio
from typing import Any

from litestar import WebSocket, websocket
from litestar.connection.base import empty_receive, empty_send
from litestar.datastructures import State
from litestar.handlers import WebsocketRouteHandler
from websockets.frames import CloseCode

from tokenlane.apis.http.body import parse_fields
from tokenlane.apis.http.context import shutting_down
from tokenlane.apis.http.errors import as_request_error
from tokenlane.apis.http.sockets import Socket
from tokenlane.apis.openai.responses.socket.frames import INTERRUPT, STEER, read_envelope
from tokenlane.apis.openai.responses.socket.lane import Lane
from tokenlane.apis.openai.responses.socket.memory import SocketMemory
from tokenlane.apis.openai.responses.socket.steering import Steer, check_steer
from tokenlane.apis.openai.responses.socket.turn import Turn, on_lane
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.json_object import Json

_MOST_LANES, _MOST_WAITING, _MOST_STEERS = 64, 256, 16


def socket_route() -> WebsocketRouteHandler:
    memory = SocketMemory()

    @websocket("/")
    async def connect(socket: WebSocket[Any, Any, Any], state: State) -> None:
        await socket.accept()
        await Session(Socket(socket, state.admission), memory).run()
        # Litestar's own refer back to it, so all would wait for the collector.
        socket.receive, socket.send = empty_receive, empty_send

    return connect


class Session:
    """It always reads, so that it notices a hang-up, and so it must refuse what cannot wait."""

    def __init__(self, socket: Socket, memory: SocketMemory) -> None:
        self._socket, self._memory = socket, memory
        self._lanes: dict[str | None, Lane] = {}  # the least recently used first
        self._ending: RequestError | None = None

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                closing = tasks.create_task(self._close_in_time())
                while (frame := await self._socket.receive()) is not None:
                    await self._take(frame, tasks)
                    del frame  # It may be large, and the next may be an hour away.
                closing.cancel()
        except Exception as error:  # Litestar would close it without a word in the log.
            failure = self._socket.context.failure = as_request_error(error)
            await self._socket.close(CloseCode.INTERNAL_ERROR, str(failure))
        finally:
            self._memory.release(self._socket)
            self._lanes.clear()

    async def _close_in_time(self) -> None:
        """When the server drains or the socket is old, but never in the middle of a response."""
        socket, seconds = self._socket, self._socket.limits.socket_seconds
        try:
            await asyncio.wait_for(socket.admission.drain_begun.wait(), seconds)
            self._ending = shutting_down()
        except TimeoutError:
            message = f"The socket is over {seconds:g} seconds old (`limits.socket_seconds`)."
            self._ending = RequestError(message, code="websocket_connection_limit_reached")
        while working := [lane.work for lane in self._lanes.values() if lane.work]:
            await asyncio.wait(working)
        code = CloseCode.SERVICE_RESTART
        if not socket.admission.draining:
            await self._refuse(self._ending, None)
            code = CloseCode.NORMAL_CLOSURE
        await socket.close(code, str(self._ending))

    async def _take(self, frame: bytes, tasks: asyncio.TaskGroup) -> None:
        envelope = await self._socket.context.read(read_envelope, frame, len(frame))
        try:
            if envelope.type == STEER:
                await self._steer(frame)
            elif envelope.type == INTERRUPT:
                await self._interrupt(envelope.response_id)
            elif self._ending:
                await self._refuse(self._ending, envelope.lane)
            else:
                lane = await self._lane(envelope.lane)
                if lane.work and not self._has_room(frame):
                    raise _busy(f"{_MOST_WAITING} frames, or `limits.body_size`, that are waiting")
                lane.add(frame, tasks)
        except RequestError as refusal:
            await self._refuse(refusal, envelope.lane)

    async def _lane(self, name: str | None) -> Lane:
        if name not in self._lanes and len(self._lanes) >= _MOST_LANES:
            if not (idle := [key for key, lane in self._lanes.items() if not lane.work]):
                raise _busy(f"{_MOST_LANES} lanes at work")
            self._memory.forget(self._socket, idle[0])
            if last := self._lanes.pop(idle[0]).response:
                await last.drop_steers("response_not_active", "Its lane has made way for another.")
        lane = self._lanes.pop(name, None) or Lane(self._socket, self._memory, name)
        self._lanes[name] = lane
        return lane

    def _has_room(self, frame: bytes) -> bool:
        lanes = self._lanes.values()
        size = len(frame) + sum(lane.held_bytes for lane in lanes)
        waiting = sum(len(lane.waiting) for lane in lanes)
        return waiting < _MOST_WAITING and size <= self._socket.limits.body_bytes()

    def _find(self, response_id: object) -> Turn | None:
        responses = (lane.response for lane in self._lanes.values())
        return next((each for each in responses if each and each.id == response_id), None)

    async def _interrupt(self, response_id: str | None) -> None:
        """Codex does this in place of hanging up. The SDK has no types for it."""
        target, named = self._find(response_id), {"response_id": response_id}
        if target and target.interrupt:
            target.interrupt()
            await target.send({"type": f"{INTERRUPT}.accepted", **named})
            return
        code = "response_not_active" if target else "response_not_found"
        error = {"code": code, "message": "No such response is running on this socket."}
        failed = {"type": f"{INTERRUPT}.failed", **named, "error": error}
        await self._socket.send(on_lane(failed, target.lane if target else None))

    async def _steer(self, frame: bytes) -> None:
        limits = self._socket.limits

        def read(frame: bytes) -> tuple[Json, str]:
            limits.check_json(frame)
            fields = parse_fields(frame)
            try:
                check_steer(fields, limits)
            except RequestError as error:
                return fields, str(error)
            return fields, ""

        fields, mistake = await self._socket.context.read(read, frame, len(frame))
        steer = Steer(fields.get("previous_response_id", ""), fields.get("input", ""), len(frame))
        target = self._find(steer.target)
        refusal = ("invalid_input", mistake) if mistake else self._why_not(target, frame)
        if target and not refusal:
            waits = target.settled  # Otherwise its lane will say so.
            target.steers.append(steer)
            await target.send(steer.accepted())
            if waits:
                await target.send(steer.pending(target.required))
        elif refusal:
            failed = steer.failed(*refusal, accepted=False)
            await (target.send if target else self._socket.send)(failed | {"sequence_number": 0})

    def _why_not(self, target: Turn | None, frame: bytes) -> tuple[str, str] | None:
        if target is None:
            return "response_not_found", "No lane of this socket has that response as its last."
        if target.ended and not (target.required and target.steerable):
            return "response_already_completed", "The response has ended. Create the next one."
        if not target.steerable:
            why = "A warm-up, a compaction or a response with `conversation` cannot be steered."
            return "steering_not_supported", why
        if self._ending:
            return "response_not_active", str(self._ending)
        if len(target.steers) >= _MOST_STEERS or not self._has_room(frame):
            why = f"At most {_MOST_STEERS} submissions, within `limits.body_size`, can wait."
            return "too_many_pending_steers", why
        return None

    async def _refuse(self, refusal: RequestError, lane: str | None) -> None:
        await self._socket.send(on_lane(self._socket.context.dialect.socket_error(refusal), lane))


def _busy(limit: str) -> RequestError:
    return RequestError(f"This socket is at its limit of {limit}.", code="queue_full", status=429)

"""The process that runs a local model. It ends when its socket to the server closes."""

import gc
import logging
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from tokenlane.engine.messages import Abort, Load, LoadFailed, Submit, Unframer, frame
from tokenlane.pipeline.errors import ConfigError

if TYPE_CHECKING:
    from tokenlane.engine.core import Engine


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unframer: Unframer[Load | Submit | Abort] = Unframer(
            msgspec.msgpack.Decoder(Load | Submit | Abort)
        )

    def receive(self, *, wait: bool) -> list[Load | Submit | Abort]:
        """Everything that has arrived; with `wait`, at least one message."""
        messages: list[Load | Submit | Abort] = []
        with suppress(BlockingIOError):
            while data := self._connection.recv(
                1 << 16, 0 if wait and not messages else socket.MSG_DONTWAIT
            ):
                messages += self._unframer.feed(data)
            raise ConnectionError("the server has gone")
        return messages

    def send(self, message: msgspec.Struct) -> None:
        self._connection.sendall(frame(message))


def _load(link: _Link) -> "Engine | None":
    (load,) = link.receive(wait=True)
    assert isinstance(load, Load)
    try:
        from tokenlane.engine.loader import load_engine

        engine, ready = load_engine(load)
    except Exception as error:
        kind = "" if isinstance(error, ConfigError) else f"{type(error).__name__}: "
        link.send(LoadFailed(f"{kind}{error}"))
        return None
    gc.freeze()  # Or each full collection would stall decoding to walk all of torch's objects.
    link.send(ready)
    return engine


def _serve(link: _Link, engine: "Engine") -> None:
    while True:
        for message in link.receive(wait=not engine.busy):
            if isinstance(message, Submit):
                engine.add(message.id, message.request)
            elif isinstance(message, Abort):
                engine.remove(message.id)
        outputs = engine.step()
        if outputs.steps or outputs.failures:
            link.send(outputs)


def main() -> None:
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    link = _Link(socket.socket(fileno=int(sys.argv[1])))
    with suppress(ConnectionError):
        if engine := _load(link):
            _serve(link, engine)


if __name__ == "__main__":
    main()

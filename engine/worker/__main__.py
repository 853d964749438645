"""The process that runs a local model. It ends when its socket to the server closes."""

import gc
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

import msgspec

from tokenlane.engine.local.messages import (
    Abort,
    Compiling,
    Encode,
    ForgetGrammar,
    ForgetImage,
    Load,
    LoadFailed,
    NewImage,
    NextGrammar,
    Ready,
    Submit,
    Transcribe,
    Unframer,
    frame,
)
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.log_format import JSON_VARIABLE, LogFormatter, adopt_library_logs

if TYPE_CHECKING:
    from tokenlane.engine.pooling.engine import PoolingEngine
    from tokenlane.engine.transcription.engine import TranscriptionEngine
    from tokenlane.engine.worker.loop import Engine

ServerMessage = (
    Load
    | Submit
    | Encode
    | Transcribe
    | Abort
    | Compiling
    | NewImage
    | ForgetImage
    | ForgetGrammar
    | NextGrammar
)

_REPORT_SECONDS = 0.5  # The server takes a long silence for a hang.


class _ServerConnection:
    """Raises `ConnectionError` once the server has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._unframer: Unframer[ServerMessage] = Unframer(msgspec.msgpack.Decoder(ServerMessage))

    def receive(self, *, wait: bool) -> list[ServerMessage]:
        """Everything that has arrived; with `wait`, at least one message."""
        messages: list[ServerMessage] = []
        with suppress(BlockingIOError):
            while data := self.connection.recv(
                1 << 16, 0 if wait and not messages else socket.MSG_DONTWAIT
            ):
                messages += self._unframer.feed(data)
            raise ConnectionError("the server has gone")
        return messages

    def send(self, *messages: msgspec.Struct) -> None:
        self.connection.sendall(b"".join(map(frame, messages)))


def _load(
    load: Load, server: _ServerConnection, compilations: socket.socket
) -> "tuple[Engine | PoolingEngine | TranscriptionEngine, Ready]":
    if load.task == "transcribe":
        from tokenlane.engine.transcription.loader import load_transcription_engine

        return load_transcription_engine(load)
    if load.vocabulary is None:
        from tokenlane.engine.pooling.engine import load_pooling_engine

        return load_pooling_engine(load)
    from tokenlane.engine.grammar.compilation.fork_server import start_fork_server
    from tokenlane.engine.grammar.worker.matching import Grammars
    from tokenlane.engine.worker.loader import load_engine

    grammars = Grammars(load.vocabulary)
    start_fork_server(compilations, grammars.tokenizer, server.connection)
    return load_engine(load, grammars)


def _serve(server: _ServerConnection, compilations: socket.socket) -> None:
    with suppress(Exception):  # While the server reads the model's files. `_load` tells of faults.
        import_module("tokenlane.engine.worker.loader")
        import_module("tokenlane.engine.grammar.worker.matching")
    if JSON_VARIABLE in os.environ:
        logging.getLogger().handlers[0].setFormatter(LogFormatter(as_json=True, secrets=True))
        adopt_library_logs()
    gc.freeze()  # Or each full collection would stall decoding to walk all of torch's objects.
    gc.enable()
    (load,) = server.receive(wait=True)
    assert isinstance(load, Load)
    try:
        engine, ready = _load(load, server, compilations)
    except Exception as error:
        kind = "" if isinstance(error, ConfigError) else f"{type(error).__name__}: "
        server.send(LoadFailed(" ".join(f"{kind}{error}".split())))
        return
    server.send(ready)
    reported = 0.0
    while True:
        for message in server.receive(wait=not engine.busy):
            engine.handle(message)
        outputs = engine.step()
        news: list[msgspec.Struct] = []
        if not engine.busy or time.monotonic() - reported > _REPORT_SECONDS:
            news.append(engine.take_statistics())
            reported = time.monotonic()
        if outputs.steps or outputs.vectors or outputs.windows or outputs.failures:
            news.append(outputs)
        if news:
            server.send(*news)


def _end_with_the_server(connection: socket.socket) -> None:
    """Even in the middle of a download or a long step, and with every fork."""
    hang_up = select.poll()
    hang_up.register(connection, select.POLLHUP)
    hang_up.poll()
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    gc.disable()  # Collecting takes a fifth of the time of the imports.
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    connection, compilations = (socket.socket(fileno=int(argument)) for argument in sys.argv[1:])
    threading.Thread(target=_end_with_the_server, args=(connection,), daemon=True).start()
    with suppress(ConnectionError):
        _serve(_ServerConnection(connection), compilations)


if __name__ == "__main__":
    main()

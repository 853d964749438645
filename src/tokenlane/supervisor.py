"""Several server processes on one listening socket. One that dies is replaced."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from tokenlane.deployment import Deployment
from tokenlane.pipeline.errors import ConfigError
from tokenlane.reloading import Control, Reread, Supervised, log_outcome
from tokenlane.running import Say

logger = logging.getLogger(__name__)

Serve = Callable[[Deployment, Control], None]  # until SIGTERM

_PAUSE_SECONDS = 1
_STOP_SECONDS = 10  # beyond the time to drain


class Supervisor:
    """Starts the server processes and passes signals on. It answers no request itself."""

    def __init__(self, serve: Serve, deployment: Deployment, reread: Reread, say: Say) -> None:
        """`serve` must pickle. Workers are spawned, since plugins may not survive a fork."""
        self._serve, self._say = serve, say
        self._deployment, self._reread = deployment, reread
        self._hang_ups, self._hang_up = multiprocessing.Pipe(duplex=False)
        self._stop_signal = signal.SIGINT
        self._workers: dict[Connection, BaseProcess] = {}

    def run(self, count: int) -> None:
        """Until SIGINT or SIGTERM. A fault before all are ready is raised as `ConfigError`."""
        signal.signal(signal.SIGTERM, self._terminated)
        signal.signal(signal.SIGHUP, lambda *_: self._hang_up.send(None))
        try:
            for _ in range(count):
                self._spawn()
            self._await_all()
            while True:
                if self._hang_ups in wait([*self._workers, self._hang_ups]):
                    self._reload()
                else:
                    self._replace_the_dead()
        except KeyboardInterrupt:
            pass
        finally:
            self._stop()

    def _terminated(self, *_: object) -> None:
        self._stop_signal = signal.SIGTERM
        raise KeyboardInterrupt

    def _spawn(self) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        with theirs:
            process = context.Process(target=_work, args=(self._serve, self._deployment, theirs))
            process.start()
        self._workers[ours] = process

    def _await_all(self) -> None:
        starting, speaker = list(self._workers), next(iter(self._workers))
        while starting:
            for pipe in _readable(starting):
                kind, text = _receive(pipe)
                if kind == "ready":
                    starting.remove(pipe)
                elif kind != "progress":
                    raise ConfigError(text or "a worker ended while it was starting")
                elif pipe is speaker:  # They all say the same.
                    self._say(text)
        self._say(text)

    def _reload(self) -> None:
        while self._hang_ups.poll():
            self._hang_ups.recv()
        try:
            deployment = self._reread(self._deployment)
        except ConfigError as fault:
            return log_outcome(fault)
        answers = self._ask(deployment, "prepared", "unprepared")
        faults = [text for kind, text in answers if kind == "unprepared"]
        if faults or not any(kind == "prepared" for kind, _ in answers):
            self._ask("discard")
            return log_outcome(faults[0] if faults else "the workers have ended")
        self._deployment = deployment
        self._ask("commit", "committed")
        return log_outcome()

    def _ask(self, order: object, *answers: str) -> list[tuple[str, str]]:
        """Waits for one of these from each worker, or for its end."""
        for pipe in self._workers:
            with suppress(OSError):
                pipe.send(order)
        waiting, given = list(self._workers) if answers else [], []
        while waiting:
            for pipe in _readable(waiting):
                if (message := _receive(pipe))[0] in (*answers, "ended"):
                    waiting.remove(pipe)
                    given.append(message)
        return given

    def _replace_the_dead(self) -> None:
        for pipe in _readable(list(self._workers)):
            kind, text = _receive(pipe)
            if kind == "fault":
                logger.error("A new worker cannot start: %s", text)
            elif kind == "ended":
                _join(process := self._workers.pop(pipe), time.monotonic() + _PAUSE_SECONDS)
                pipe.close()
                logger.error("A worker ended with status %s, and is replaced", process.exitcode)
                time.sleep(_PAUSE_SECONDS)
                self._spawn()

    def _stop(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        for process in self._workers.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, self._stop_signal)
        deadline = time.monotonic() + self._deployment.server.drain_seconds + _STOP_SECONDS
        for process in self._workers.values():
            _join(process, deadline)


def _readable(pipes: list[Connection]) -> list[Connection]:
    ready = wait(pipes)
    return [pipe for pipe in pipes if pipe in ready]


def _receive(pipe: Connection) -> tuple[str, str]:
    try:
        kind, text = pipe.recv()
    except (EOFError, ConnectionError):
        return "ended", ""
    return kind, text


def _join(process: BaseProcess, deadline: float) -> None:
    process.join(max(deadline - time.monotonic(), 0))
    process.kill()
    process.join()


def _work(serve: Serve, deployment: Deployment, pipe: Connection) -> None:
    def end_with_the_supervisor() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os.kill(os.getpid(), signal.SIGINT)

    os.setpgid(0, 0)  # Ctrl-C then reaches the supervisor alone, which stops each worker once.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # It still writes its log to the terminal.
    os.set_inheritable(pipe.fileno(), False)  # Its closing is the sign of this process's end.
    threading.Thread(target=end_with_the_supervisor, daemon=True).start()
    try:
        serve(deployment, Supervised(pipe))
    except KeyboardInterrupt:
        pass
    except ConfigError as error:
        Supervised(pipe).tell("fault", str(error))

"""Starting and ending a worker process."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil


class WorkerProcess:
    """It begins its imports at once, which take seconds, and then waits to be told its model."""

    def __init__(self) -> None:
        self.connection, its_connection = socket.socketpair()
        # To the grammar fork server, which it forks.
        self.compilations, its_compilations = socket.socketpair()
        with its_connection, its_compilations:
            descriptors = [its_connection.fileno(), its_compilations.fileno()]
            # In a session of its own, so that Ctrl-C reaches the server alone, which then stops it.
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "tokenlane.engine.worker",
                    *map(str, descriptors),
                ],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._killed = False

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            return sum(psutil.Process(self._process.pid).cpu_times()[:2])
        return 0

    def kill(self) -> None:
        """Neither it nor its forks hold anything to save."""
        if not self._killed:  # Once it is reaped, its id may be another's.
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """Blocks until its memory is free."""
        self.kill()
        self._process.wait()
        self.connection.close()
        self.compilations.close()

"""The fork server: the process that forks a child for each compilation.

xgrammar has no time or memory limit, and only a process can be stopped. Forked from the worker
before it has threads or weights, this one shares its imports, so a child starts in milliseconds.
Where there is no worker, or its fork server has died, it runs as a program of its own.
"""

import gc
import os
import random
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import numpy as np
import psutil
import xgrammar

from tokenlane.engine.grammar.compilation.lowering import Refused, compile_tag, lower_grammar
from tokenlane.engine.grammar.worker.matching import Grammars
from tokenlane.engine.local.messages import Compiled, CompileJob, GrammarVocabulary

# Gives a job's answer from its mended tag and its compiled grammar, or raises `Refused`.
Export = Callable[[CompileJob, str, xgrammar.CompiledGrammar], str]

_MEMORY_BYTES = 1 << 30
_TRIAL_TOKENS, _TRIAL_SECONDS = 12, 1.5
_NO_MEMORY = "it is too complex to compile within the memory limit"
# The ends that a grammar brings on a child. Any other signal has come from outside.
_FAULTS: dict[int, str] = {signal.SIGPROF: "it is too complex to compile within the time limit"}
_FAULTS |= dict.fromkeys((signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS), _NO_MEMORY)


def for_worker(job: CompileJob, tag: str, compiled: xgrammar.CompiledGrammar) -> str:
    return tag if job.mode == "lazy" else str(compiled.serialize_json())


def start_fork_server(
    requests: socket.socket, tokenizer: xgrammar.TokenizerInfo, *others: socket.socket
) -> None:
    """`others` must not be held open."""
    if os.fork():
        requests.close()
        return
    try:
        for other in others:
            other.close()
        _serve(requests, tokenizer, for_worker)
    finally:
        os._exit(0)


def main(export: Export = for_worker) -> None:
    """Its last argument is its socket, and the vocabulary comes on its standard input."""
    if not (given := sys.stdin.buffer.read()):  # The server has gone.
        return
    tokenizer = Grammars(msgspec.msgpack.decode(given, type=GrammarVocabulary)).tokenizer
    gc.freeze()  # Or a collection in a child would copy every page.
    print("ready", flush=True)
    _serve(socket.socket(fileno=int(sys.argv[-1])), tokenizer, export)


def _serve(requests: socket.socket, tokenizer: xgrammar.TokenizerInfo, export: Export) -> None:
    """Until `requests` closes. Each message on it brings the socket of one job."""
    jobs: dict[int, socket.socket] = {}

    def reap(*_: object) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with jobs.pop(ended[0]) as job, suppress(OSError):
                    if fault := _FAULTS.get(-os.waitstatus_to_exitcode(ended[1])):
                        job.send(msgspec.msgpack.encode(Compiled(fault=fault)))

    signal.signal(signal.SIGCHLD, reap)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        job = socket.socket(fileno=descriptors[0])
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # until it is in `jobs`
        try:
            if not (child := os.fork()):
                for other in (requests, *jobs.values()):
                    other.close()
                _work(job, tokenizer, export)
            jobs[child] = job
        except OSError:
            job.close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])


def _work(connection: socket.socket, tokenizer: xgrammar.TokenizerInfo, export: Export) -> None:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Its warnings quote the client's text.
        connection.setblocking(True)
        job = msgspec.msgpack.decode(connection.makefile("rb").read(), type=CompileJob)
        signal.setitimer(signal.ITIMER_PROF, job.seconds)  # A busy machine does not use it up.
        limit = psutil.Process().memory_info().vms + _MEMORY_BYTES
        with suppress(ValueError):  # macOS has no such limit.
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            tag = lower_grammar(job.grammar, tokenizer.vocab_size, compact_json=job.compact_json)
            compiled = compile_tag(tag, tokenizer, lazy=job.mode == "lazy")
            if job.mode != "lazy":  # The parts of a lazy one have been tried alone.
                _try_out(compiled, tokenizer.vocab_size)
            result = Compiled(b"" if job.mode == "vet" else export(job, tag, compiled).encode())
        except Refused as fault:
            result = Compiled(fault=str(fault))
        except MemoryError:
            result = Compiled(fault=_NO_MEMORY)
        except Exception as error:
            result = Compiled(fault=f"it cannot be compiled ({type(error).__name__})")
        signal.setitimer(signal.ITIMER_PROF, 0)
        connection.sendall(msgspec.msgpack.encode(result))
        connection.shutdown(socket.SHUT_WR)  # Giving back its memory takes a while.
    finally:
        os._exit(0)


def _try_out(compiled: xgrammar.CompiledGrammar, vocab_size: int) -> None:
    """An ambiguous grammar can compile quickly and then hold up the model's loop at every token."""
    matcher, bitmask = (
        xgrammar.GrammarMatcher(compiled),
        xgrammar.allocate_token_bitmask(1, vocab_size),
    )
    started, chance = time.process_time(), random.Random(0)
    for _ in range(_TRIAL_TOKENS):
        matcher.fill_next_token_bitmask(bitmask)
        if time.process_time() - started > _TRIAL_SECONDS:
            raise Refused("it is too ambiguous to follow at speed")
        allowed = np.unpackbits(bitmask.numpy().view(np.uint8), bitorder="little")[
            :vocab_size
        ].nonzero()[0]
        if not len(allowed):
            raise Refused("it allows nothing that this model can write")
        if (
            not matcher.accept_token(int(allowed[chance.randrange(len(allowed))]))
            or matcher.is_terminated()
        ):
            return


if __name__ == "__main__":
    main()

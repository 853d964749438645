"""The process that forks a child for each compilation.

xgrammar has no time or memory limit, and only a process can be stopped. Forked from the worker
before it has threads or weights, this one shares its imports, so a child starts in milliseconds.
"""

import os
import random
import resource
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
import numpy as np
import psutil
import xgrammar

from tokenlane.engine.grammar.lowering import Refused, compile_grammar
from tokenlane.engine.local.messages import Compiled, CompileJob

Export = Callable[[CompileJob, xgrammar.CompiledGrammar], str]

_MEMORY_BYTES = 1 << 30
_TRIAL_TOKENS, _TRIAL_SECONDS = 12, 1.5


def start_forge(
    requests: socket.socket, tokenizer: xgrammar.TokenizerInfo, *others: socket.socket
) -> None:
    """Each message on `requests` brings the socket of one job. `others` must not be held open."""
    if os.fork():
        requests.close()
        return
    try:
        for other in others:
            other.close()
        run_forge(requests, tokenizer, lambda _, compiled: compiled.serialize_json())
    finally:
        os._exit(0)


def run_forge(requests: socket.socket, tokenizer: xgrammar.TokenizerInfo, export: Export) -> None:
    """Until `requests` closes. `export` gives each job's answer, or raises `Refused`."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as job, suppress(OSError):
            if not os.fork():
                requests.close()
                _work(job, tokenizer, export)


def _work(connection: socket.socket, tokenizer: xgrammar.TokenizerInfo, export: Export) -> None:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Its warnings quote the client's text.
        connection.setblocking(True)
        job = msgspec.msgpack.decode(connection.makefile("rb").read(), type=CompileJob)
        signal.setitimer(signal.ITIMER_REAL, job.seconds)
        limit = psutil.Process().memory_info().vms + _MEMORY_BYTES
        with suppress(ValueError):  # macOS has no such limit.
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            compiled = compile_grammar(job.grammar, tokenizer, compact_json=job.compact_json)
            _try_out(compiled, tokenizer.vocab_size)
            result = Compiled(export(job, compiled).encode())
        except Refused as fault:
            result = Compiled(fault=str(fault))
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.sendall(msgspec.msgpack.encode(result))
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

"""The `tokenlane` command."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from tokenlane.commands.start_up import gc_paused
from tokenlane.pipeline.errors import ConfigError

_MODEL_FLAGS = (
    ("--served-model-name", "NAME", str, "what clients call the model; default: MODEL"),
    ("--revision", "NAME", str, "on the hub: a branch, a tag or a commit"),
    ("--max-model-len", "TOKENS", int, "the context length; default: the model's own"),
    ("--device", "DEVICE", str, "auto, cpu, cuda or cuda:N"),
    (
        "--chat-template",
        "FILE",
        str,
        "replaces the model's own template; or a name, such as chatml",
    ),
)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every locale has every character.
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    # Requests have threads of their own. In the tokenizer's pool, huge ones would block the rest.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Pillow clears a picture's memory with the GIL held, unless it comes straight from the system.
    os.environ.setdefault("PILLOW_BLOCK_SIZE", "64m")
    try:
        with gc_paused():  # Imported on demand, so that --help is instant.
            command = import_module(f"tokenlane.commands.{options.command}")
        status: int = command.run(options)
    except ConfigError as error:
        print(f"tokenlane: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tokenlane", description="An OpenAI-compatible LLM server.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('tokenlane')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.add_argument("model", nargs="?", metavar="MODEL", help="a hub id or a folder")
        command.add_argument("-c", "--config", type=Path, metavar="FILE", help="deployment YAML")
        for flag, metavar, kind, meaning in _MODEL_FLAGS:
            command.add_argument(flag, metavar=metavar, type=kind, help=meaning)
        command.add_argument(
            "--trust-remote-code",
            action="store_const",
            const=True,
            help="run Python code that a model brings",
        )
        command.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="KEY.PATH=VALUE",
            help="any key of the deployment file, such as executor.weights=int8",
        )
        return command

    serve = add("serve", "Serve models over HTTP.")
    serve.add_argument("--host", help="default: 127.0.0.1")
    serve.add_argument("--port", type=int, help="default: 8000; 0 takes any free one")
    serve.add_argument(
        "--api-key", action="append", default=[], metavar="KEY", help="clients must send it"
    )
    check = add("check", "Validate a deployment and print its chains. Loads no weights.")
    check.add_argument("--json", action="store_true", help="print JSON")
    check.add_argument("--schema", action="store_true", help="print the file's JSON Schema")
    render = add(
        "render", "Read a Chat Completions body a line, and write its prompt and token ids."
    )
    render.add_argument("--explain", action="store_true", help="also what each processor changed")
    commands.add_parser(
        "processors", help="List the installed processors and middleware, with their options."
    )
    parse = add(
        "parse", "Read raw model output a line, and write its reasoning, content and calls."
    )
    batch = add("batch", "Answer a file of requests in OpenAI's batch format, with no server.")
    batch.add_argument("input", type=Path, metavar="IN.jsonl", help="a request a line")
    batch.add_argument("output", type=Path, metavar="OUT.jsonl", help="a result a line, in order")
    for each in (render, parse, batch):
        each.add_argument("--strict", action="store_true", help="exit with 1 if a line fails")
    return parser

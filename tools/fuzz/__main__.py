"""Fuzzes one of our parsers with atheris, against an oracle. From the repository's root:

    pip install --target /tmp/atheris atheris
    PYTHONPATH=/tmp/atheris:tools:tests python -m fuzz TARGET [--seconds 180] [--corpus FOLDER]

It goes on after a fault, and ends with the shortest example of each kind and exit status 1.
"""

import argparse
import importlib
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import atheris

from fuzz.choices import Choices, Fault

TARGETS = ("formats", "templates", "patterns", "schemas", "gbnf")
EXAMPLES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=180, help="of CPU time")
    parser.add_argument("--corpus", type=Path, help="keeps the inputs that reached new code")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    ours = ["tokenlane.processors", "tokenlane.engine.grammar"]
    with atheris.instrument_imports(include=ours):
        check = importlib.import_module(f"fuzz.{options.target}").check
    corpus = options.corpus or Path(tempfile.mkdtemp(prefix="fuzz-"))
    corpus.mkdir(exist_ok=True)
    for number in range(200):
        (corpus / f"seed{number}").write_bytes(random.Random(number).randbytes(200))
    outcomes, faults, end = Counter(), {}, time.process_time() + options.seconds

    def note(kind: str, example: str) -> None:
        outcomes[f"FAULT: {kind}"] += 1
        faults[kind] = sorted({*faults.get(kind, ()), example}, key=len)[:EXAMPLES]

    def one(data: bytes) -> None:
        choices = Choices(data)
        try:
            outcomes[check(choices)] += 1
        except Fault as fault:
            note(str(fault.args[0]), f"{choices.subject!r} {fault.args[1:]!r}")
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            kind = f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}"
            note(kind, f"{choices.subject!r} {error}")
        if time.process_time() > end:
            for kind, examples in faults.items():
                print(kind, *(f"  {each[:700]}" for each in examples), sep="\n")
            print(f"{outcomes.total()} inputs: {dict(outcomes)}", flush=True)
            os._exit(bool(faults))  # libFuzzer's loop has no other way out.

    flags = ["-max_len=600", "-len_control=0", "-timeout=120", f"-seed={options.seed}"]
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}/", *flags], one)
    atheris.Fuzz()


main()

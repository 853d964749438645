"""The loop of the commands that answer each line of their input with a line of JSON."""

import json
import sys
from collections.abc import Callable
from typing import Any

from tokenlane.apis.http.body import parse_fields
from tokenlane.apis.openai.dialect import error_body
from tokenlane.pipeline.errors import RequestError


def answer_lines(answer: Callable[[dict[str, Any]], dict[str, Any]], *, strict: bool) -> int:
    """Returns the exit status. A line that fails never stops the rest."""
    failed = []
    for number, line in enumerate(sys.stdin.buffer, 1):
        if line.strip():
            try:
                result = answer(parse_fields(line))
            except RequestError as error:
                result = error_body(error)
            if "error" in result:
                failed.append(number)
            print(json.dumps(result), flush=True)
    if strict and failed:
        others = f" and {len(failed) - 1} more" if len(failed) > 1 else ""
        print(f"tokenlane: line {failed[0]}{others} failed", file=sys.stderr)
    return int(strict and bool(failed))

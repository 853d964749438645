"""tokenlane render"""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from tokenlane.apis.body import parse_fields
from tokenlane.apis.chat.request import read_chat
from tokenlane.apis.errors import error_body
from tokenlane.deployment import load_deployment
from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.explain import explain
from tokenlane.pipeline.served import ServedModel, select_model
from tokenlane.wiring import build_models


def run(options: Namespace) -> int:
    models = build_models(
        load_deployment(
            options.config, options.model, options.chat_template, options.trust_remote_code
        ),
        options.config,
    )
    for line in sys.stdin.buffer:
        if line.strip():
            print(json.dumps(_render(models, line, options.explain)), flush=True)
    return 0


def _render(models: Sequence[ServedModel], line: bytes, explaining: bool) -> dict[str, Any]:
    try:
        body, request = read_chat(parse_fields(line))
        # Recorded bodies carry other servers' model names, so a lone model takes them all.
        model = select_model(models, body.model if len(models) > 1 else None, "generate")
        if explaining:
            return explain(model, request)
        model.prepare(request)
    except RequestError as error:
        return error_body(error)
    return {"prompt": str(request.prompt), "token_ids": request.token_ids}

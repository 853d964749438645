"""tokenlane render"""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

from tokenlane.apis.openai.chat.request import read_chat
from tokenlane.commands.flags import deployment_of
from tokenlane.commands.lines import answer_lines
from tokenlane.commands.start_up import gc_paused
from tokenlane.pipeline.explain import explain
from tokenlane.pipeline.hooks import started
from tokenlane.pipeline.selection import select_adapter, select_model
from tokenlane.pipeline.served_model import ServedModel
from tokenlane.wiring import build_models


def run(options: Namespace) -> int:
    with gc_paused():
        models = build_models(deployment_of(options), options.config)
    with started(step for model in models if not model.base for step in model.input_steps()):
        return answer_lines(partial(_render, models, options.explain), strict=options.strict)


def _render(
    models: Sequence[ServedModel], explaining: bool, fields: dict[str, Any]
) -> dict[str, Any]:
    body, request = read_chat(fields)
    # Recorded bodies carry other servers' model names, so a lone model takes them all.
    several = sum(not model.base for model in models) > 1
    model = select_model(models, body.model if several else None, "generate")
    if body.lora_path:
        model = select_adapter(models, model, body.lora_path)
    if explaining:
        return explain(model, request)
    request.trial = True
    model.prepare(request)
    return {"prompt": str(request.prompt), "token_ids": request.token_ids}

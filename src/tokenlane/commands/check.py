"""tokenlane check"""

import json
from argparse import Namespace
from textwrap import indent
from typing import Any

from tokenlane.chains import DEFAULT
from tokenlane.commands.flags import deployment_of
from tokenlane.commands.schema import deployment_schema
from tokenlane.commands.start_up import gc_paused
from tokenlane.pipeline.mistakes import is_built_in
from tokenlane.pipeline.served_model import ServedModel
from tokenlane.processors.formats.derivation.reasoning import DERIVED
from tokenlane.processors.formats.descriptions import describe
from tokenlane.processors.formats.detection import reasoning_format_of, tool_format_of
from tokenlane.processors.input.system_prompt import SystemPrompt
from tokenlane.wiring import build_models, format_warnings
from tokenlane.yaml_file import as_yaml


def run(options: Namespace) -> int:
    if options.schema:
        print(json.dumps(deployment_schema(), indent=2))
        return 0
    with gc_paused():
        models = build_models(deployment_of(options), options.config)
    reports = [_report(model) for model in models if not model.base]
    if options.json:
        print(json.dumps({"models": reports}, indent=2, ensure_ascii=False))
    else:
        print("\n\n".join(map(_as_text, reports)))
    return 0


def _report(model: ServedModel) -> dict[str, Any]:
    generates = model.info.task == "generate"
    input_notes = [f"{name}: {n}" for name, step in model.input_steps() for n in step.notes()]
    return {
        "name": model.name,
        "source": model.info.source,
        "adapters": list(model.info.adapters),
        "task": model.info.task,
        "context_length": model.info.context_length,
        "middleware": [name for name, _ in model.middleware.steps],
        "input": {kind: [name for name, _ in chain.steps] for kind, chain in model.input.items()},
        # Apart from the chains, which can be pasted into a deployment file as they are.
        "after_input": ["constrain"] if generates else [],
        "output": [name for name, _ in model.output.steps if generates],
        "tool_format": model.info.tool_format,
        "reasoning_format": model.info.reasoning_format,
        "derived": _derived(model),
        "notes": model.notes() if generates else input_notes,
        "warnings": [*format_warnings(model), *_warnings(model)],
    }


def _derived(model: ServedModel) -> list[dict[str, Any]]:
    """The output steps that would give the formats that were read off the template."""
    info, steps = model.info, []
    if info.reasoning_format == DERIVED:
        steps.append({"split_reasoning": {"format": describe(reasoning_format_of(info))}})
    if info.tool_format == DERIVED:
        steps.append({"parse_tools": {"format": describe(tool_format_of(info))}})
    return steps


def _warnings(model: ServedModel) -> list[str]:
    """Of the built-in steps, only a system prompt is something that a client might evade."""
    if "completion" not in model.input:
        return []
    raw = {type(step) for _, step in model.input["completion"].steps}
    evaded = [name for name, step in model.middleware.steps if "completion" not in step.chains]
    evaded += [
        name
        for name, step in model.input["chat"].steps
        if type(step) not in raw and (isinstance(step, SystemPrompt) or not is_built_in(step))
    ]
    return [
        f"`{name}` applies to chats alone, so /v1/completions and /v1/score get around it. "
        "Give the completion chain its like, or set `input.completion: false`."
        for name in evaded
    ]


def _as_text(report: dict[str, Any]) -> str:
    rows = [
        ("source", report["source"]),
        *(("adapter", name) for name in report["adapters"]),
        ("task", report["task"]),
        ("context", f"{report['context_length']} tokens"),
        *[("middleware", " → ".join(report["middleware"]))] * bool(report["middleware"]),
        *(
            (kind, " → ".join(steps + report["after_input"]))
            for kind, steps in report["input"].items()
        ),
        *[("output", " → ".join(report["output"]))] * bool(report["output"]),
        *(("note", note) for note in report["notes"]),
        *(("warning", warning) for warning in report["warnings"]),
    ]
    lines = [report["name"], *(f"  {label:<12}{value}" for label, value in rows)]
    if report["derived"]:
        lines.append(f"  {'derived':<12}to change it, paste this under the model, and edit it:")
        lines.append(indent(as_yaml({"output": [DEFAULT, *report["derived"]]}), "    ").rstrip())
    return "\n".join(lines)

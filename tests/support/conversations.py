"""Conversations as clients send them."""

import json

AWKWARD = ' Größe 帆 😀 <b>&"it\'s"</b> [x] \\n\t\x1f\u2028\n'


def tool(name, description="Does it.", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TIDE = tool(
    "lookup_tide",
    "Look up the tide for a harbor.",
    harbor={"type": "string", "description": "Its name."},
    days={"type": "integer", "description": "How many."},
)
RICH = tool(
    "plan",
    AWKWARD,
    ratio={"type": "number", "minimum": 1e-07, "maximum": 1.0, "default": 1.0},
    mode={"type": "string", "enum": ["a", "é"], "default": "a"},
    tag={"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    crew={"type": ["integer", "null"], "description": "Two\nlines."},
    items={"type": "array", "items": {"type": "object", "properties": {"x": {"type": "boolean"}}}},
    bare={"type": "array"},
    extra={"type": "object", "additionalProperties": {"type": "number"}},
)


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **extra):
    return {"role": "assistant", "content": text, **extra}


def call(name="lookup_tide", arguments=None, id="call_0123456789ab"):
    arguments = json.dumps({"harbor": "Osk"}) if arguments is None else arguments
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(text="low tide", id="call_0123456789ab"):
    return {"role": "tool", "tool_call_id": id, "content": text}


def tool_loop(arguments=None, content=None, **extra):
    calls = [call(arguments=arguments)]
    return [user("How is the tide?"), assistant(content, tool_calls=calls, **extra), result()]

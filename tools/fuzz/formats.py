"""Output formats: the same result wherever the text is cut, and arguments that are JSON."""

import json
from itertools import pairwise

from fuzz.choices import Choices, Fault
from support.paths import DATA
from tokenlane.commands.parse import replay

CASES = [
    {name: value for name, value in json.loads(line).items() if value is not None}
    for line in (DATA / "output_cases.jsonl").read_text().splitlines()
]
NOISE = [
    *"{}[]()<>\"'\\,:=\n\t\r\0 -+._0e/|é😀\u2028",
    *("\\u", "\\ud83d", "\\ude00", "\\x4", "\\N{", "1e999", "NaN", "Infinity", "01", "0x1f", "1j"),
    *("null", "None", "True", "true", '"""', "'''", "```", "<![CDATA[", "]]>", "&amp;"),
    *("<think>", "</think>", '"name"', '"arguments"', "[" * 300, "9" * 5000),
]


def check(choices: Choices) -> str:
    case = choices.pick(CASES)
    text = case["output"]
    for _ in range(choices.below(6)):
        start = choices.below(len(text) + 1)
        text = text[:start] + _graft(choices, text) + text[start + choices.pick([0, 1, 2, 9, 30]) :]
    case = case | {"finish": choices.pick(["stop", "length"])}
    choices.subject = case.get("tool_format"), case.get("reasoning_format"), case["finish"], text
    whole = replay(case | {"output": text})
    cuts = sorted(choices.several(lambda: choices.below(len(text) + 1), 4))
    splits = [[text[a:b] for a, b in pairwise([0, *cuts, len(text)])]]
    for chunks in splits + [list(text)] * (len(text) < 600):
        if (result := replay(case | {"output": chunks})) != whole:
            raise Fault("a cut changes the result", whole, result)
    json.dumps(whole, ensure_ascii=False).encode()  # A lone surrogate could not be sent.
    calls = whole["tool_calls"]
    # The token limit may leave the last call unfinished.
    for call in calls[: -1 if case["finish"] == "length" else None]:
        if not _is_object(call["arguments"]):
            raise Fault("arguments are no JSON object", call)
    return "calls" if calls else "text"


def _graft(choices: Choices, text: str) -> str:
    match choices.below(4):
        case 0:
            return ""
        case 1:
            return choices.pick(NOISE)
        case 2:
            donor = text
        case _:
            donor = choices.pick(CASES)["output"]
    return donor[choices.below(len(donor) + 1) :][: choices.below(80)]


def _is_object(text: str) -> bool:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return isinstance(json.loads(text, parse_constant=refuse, parse_int=str), dict)
    except ValueError:
        return False

"""An assistant's turn as the model would write it: a rendering, less the prompt before it."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenlane.pipeline.request import Message, ToolCall
from tokenlane.processors.formats.derivation.atoms import atoms, shared_start, units
from tokenlane.processors.templates.probed_template import SAMPLE_TOOL, ProbedTemplate

NAME, OTHER_NAME = "probe_tool", "probe_other"
IDS = ("idProbeAa", "idProbeBb", "idProbeCc")
TEXT, THOUGHT, VALUE, NEXT_QUESTION = "Probe-text", "Probe-thought", "Probe-value", "Probe-more"

_QUESTION = "Probe-question"
_TYPES: dict[str, dict[str, Any]] = {
    **{key: {"type": "string"} for key in ("probe_a", "probe_b")},
    "probe_c": {"type": "integer"},
    "probe_d": {"type": "number"},
    "probe_e": {"type": "boolean"},
    "probe_f": {"type": "array", "items": {"type": "string"}},
    "probe_g": {"type": "object", "properties": {"probe_n": {"type": "integer"}}},
    "probe_h": {"type": "null"},
}
_PROPERTIES = {key: schema | {"description": "Any."} for key, schema in _TYPES.items()}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Probes.", "parameters": _PARAMETERS},
    }
    for name in (NAME, OTHER_NAME)
]

Call = tuple[str, dict[str, Any]]
ONE_CALL: list[Call] = [(NAME, {"probe_a": VALUE})]


class Turns:
    """Renders each turn once, after the same question and with thinking on."""

    def __init__(self, probed: ProbedTemplate) -> None:
        self.probed, self.profile = probed, probed.profile
        self._rendered: dict[str, str] = {}
        self._tools = TOOLS if self.profile.reads_tools else None
        if self._tools and not self.prompt():  # It fails on one of their types.
            self._tools = [SAMPLE_TOOL]

    def prompt(self, **variables: Any) -> str:
        """From the end of the question on."""
        return self._render([], add_generation_prompt=True, **variables)

    def turn(self, text: str = "", calls: Sequence[Call] = (), reasoning: str | None = None) -> str:
        """Through to the end of the rendering. Empty if the template fails."""
        return self._after_header(self._with(text, calls, reasoning))

    def earlier_turn(self) -> str:
        """A turn of text, up to the next question."""
        later = Message(role="user", content=NEXT_QUESTION)
        rendered = self._render([Message(role="assistant", content=TEXT), later])
        return rendered.partition(TEXT)[2].partition(NEXT_QUESTION)[0]

    def prompted(self, **variables: Any) -> str:
        """What the prompt writes of the turn for the model."""
        return self._after_header(self.prompt(**variables))

    def header_end(self) -> str:
        """The last marker or word of the header."""
        prompt = self.prompt().rstrip()
        return "".join(units(prompt.removesuffix(self.prompted().rstrip()))[-1:]).strip()

    @cached_property
    def header(self) -> list[str]:
        """The atoms, without whitespace, with which the prompt and every kind of turn begin."""
        prompt, plain = _solid(self.prompt()), self._with(TEXT, (), None)
        others = [self._with(TEXT, (), THOUGHT), self._with("", ONE_CALL, None)]
        before = header = _solid(plain.partition(TEXT)[0])
        for other in filter(None, others):
            header = shared_start(header, _solid(other))
        shared = shared_start(header, prompt)
        # A template may put instructions before the header, but only that of the turn to come.
        ends = [i + 1 for i, atom in enumerate(header) if [atom] == prompt[-1:]]
        return before[: max([len(shared), *ends[:1]])] if len(shared) < len(prompt) else shared

    def _after_header(self, rendered: str) -> str:
        found = re.match(r"\s*" + r"\s*".join(map(re.escape, self.header)), rendered)
        return rendered[found.end() :].lstrip() if found else ""

    def _with(self, text: str, calls: Sequence[Call], reasoning: str | None) -> str:
        key = repr((text, calls, reasoning))
        if key not in self._rendered:
            as_text = self.profile.arguments == "string"
            made = [
                ToolCall(
                    id=id_, name=name, arguments=json.dumps(x, ensure_ascii=False) if as_text else x
                )
                for id_, (name, x) in zip(IDS, calls, strict=False)
            ]
            turn = Message(role="assistant", content=text, reasoning=reasoning, tool_calls=made)
            self._rendered[key] = self._render([turn])
        return self._rendered[key]

    def _render(self, later: list[Message], **variables: Any) -> str:
        efforts = {x.variable: y for x in self.profile.efforts if (y := x.nearest(None, True))}
        usual = (
            dict.fromkeys(self.profile.switches, True) | efforts | {"add_generation_prompt": False}
        )
        messages = [Message(role="user", content=_QUESTION), *later]
        return self.probed.sample(messages, tools=self._tools, **usual | variables).rpartition(
            _QUESTION
        )[2]


def _solid(text: str) -> list[str]:
    return [atom for atom in atoms(text) if not atom.isspace()]

"""A template, with what is known of it and the means to find out more."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from tokenlane.pipeline.request import Message, Role, ToolCall
from tokenlane.processors.templates.profile import Profile, unprotected
from tokenlane.processors.templates.renderer import Bounds, OverLimit, Template, TemplateError

SAMPLE_CALL = ToolCall(id="a1B2c3D4e", name="probe_tool", arguments={"place": "Probe-value"})
PLACE = {"place": {"type": "string", "description": "Where."}}
SAMPLE_FUNCTION = {
    "name": SAMPLE_CALL.name,
    "description": "Probes.",
    "parameters": {"type": "object", "properties": PLACE, "required": ["place"]},
}
SAMPLE_TOOL = {"type": "function", "function": SAMPLE_FUNCTION}


def turns(*roles: Role) -> list[Message]:
    return [Message(role=role, content=f"Probe-{role}-{i}") for i, role in enumerate(roles)]


_PROBING = Bounds()


class ProbedTemplate:
    """A template with its profile, which the probes fill in by trying conversations."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.template = Template(source)
        self.profile = Profile(prints_call_ids=False)
        self.samples: list[str] = []  # everything that it rendered
        self.with_tools = ""  # a prompt that offers the sample tool
        # Probes compare renderings, so for them the clock stands still.
        self._clock = {"strftime_now": datetime.now().strftime}
        self._constants = {**special_tokens, "documents": None}
        self.tools: list[dict[str, Any]] | None = None
        self.call = SAMPLE_CALL
        # As text: this object is cached, and a traceback would keep a whole deployment alive.
        self.last_error = "it shows no message"

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        bounds: Bounds = _PROBING,
        sizes: Mapping[str, int] | None = None,
        /,
        **variables: Any,
    ) -> str:
        given = {**self._constants, **variables, "messages": messages}
        if not self.profile.takes_null_tools and given.get("tools") is None:
            given.pop("tools", None)
        return self.template.render(given, bounds, sizes)

    def sample(self, messages: Sequence[Message], **variables: Any) -> str:
        """Empty if the template fails."""
        spelled = [self.profile.spell(message, unprotected) for message in messages]
        try:
            return self.render(spelled, **self._clock | variables)
        except (TemplateError, OverLimit):
            return ""

    def attempt(self, messages: Sequence[Message], variables: Any = None, **traits: Any) -> str:
        """Empty if the template fails."""
        spelled = [replace(self.profile, **traits).spell(m, unprotected) for m in messages]
        defaults = {"tools": self.tools, "add_generation_prompt": True, **self._clock}
        try:
            self.samples.append(self.render(spelled, **defaults | (variables or {})))
        except OverLimit as error:  # Trying dozens more conversations would take minutes.
            raise TemplateError(f"on a short conversation it goes {error}") from None
        except TemplateError as error:
            self.last_error = str(error)
            return ""
        return self.samples[-1]

    def keeps(self, messages: Sequence[Message], **traits: Any) -> bool:
        text = self.attempt(messages, **traits)
        return bool(text) and all(str(message.text) in text for message in messages)

    def keeps_in_order(self, messages: Sequence[Message]) -> bool:
        places = list(map(self.attempt(messages).find, (str(each.text) for each in messages)))
        return min(places) >= 0 and places == sorted(places)

    def learn(self, **traits: Any) -> None:
        self.profile = replace(self.profile, **traits)

    def exchange(self, *calls: ToolCall, **fields: Any) -> list[Message]:
        results = [
            Message(role="tool", content=f"Probe-result-{c.id}", tool_call_id=c.id) for c in calls
        ]
        turn = Message(role="assistant", tool_calls=list(calls), **{"content": ""} | fields)
        return [*turns("user"), turn, *results]

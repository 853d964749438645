"""Finds a template's profile by rendering sample conversations and seeing what comes through."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from tokenlane.pipeline.image import ImagePart
from tokenlane.pipeline.request import Message, Role, TextPart, ToolCall
from tokenlane.processors.templates.profile import THINKING_PART, Profile, unprotected
from tokenlane.processors.templates.renderer import Bounds, OverLimit, Template, TemplateError
from tokenlane.processors.templates.response_format import VARIABLE, FormatShape, spell_format

SAMPLE_CALL = ToolCall(id="a1B2c3D4e", name="probe_tool", arguments={"place": "Probe-value"})
_PLACE = {"place": {"type": "string", "description": "Where."}}
_FUNCTION = {
    "name": SAMPLE_CALL.name,
    "description": "Probes.",
    "parameters": {"type": "object", "properties": _PLACE, "required": ["place"]},
}
SAMPLE_TOOL = {"type": "function", "function": _FUNCTION}


def _turns(*roles: Role) -> list[Message]:
    return [Message(role=role, content=f"Probe-{role}-{i}") for i, role in enumerate(roles)]


_PROBING = Bounds()


class ProbedTemplate:
    """Raises `TemplateError` if the template cannot render even one user message."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.template = Template(source)
        self.profile = Profile(prints_call_ids=False)
        self.samples: list[str] = []  # everything that it rendered
        self.with_tools = ""  # a prompt that offers the sample tool
        self.with_call = ""  # what follows the user's text where the sample call is made
        self._constants = {**special_tokens, "documents": None}
        self._tools: list[dict[str, Any]] | None = None
        self._call = SAMPLE_CALL
        self._last_error = TemplateError("it renders nothing for a user's message")
        self._probe_content()
        self._probe_roles()
        self._probe_tools()
        self._probe_calls()
        self._probe_results()
        self._probe_reasoning()
        self._probe_images()
        self._probe_response_format()

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        bounds: Bounds = _PROBING,
        sizes: Mapping[str, int] | None = None,
        /,
        **variables: Any,
    ) -> str:
        given = {**self._constants, **variables, "messages": messages}
        return self.template.render(given, bounds, sizes)

    def _try(self, messages: Sequence[Message], variables: Any = None, **traits: Any) -> str:
        """Empty if the template fails."""
        spelled = [replace(self.profile, **traits).spell(m, unprotected) for m in messages]
        defaults = {"tools": self._tools, "add_generation_prompt": True}
        try:
            self.samples.append(self.render(spelled, **defaults | (variables or {})))
        except OverLimit as error:  # Trying dozens more conversations would take minutes.
            raise TemplateError(f"on a short conversation it goes {error}") from None
        except TemplateError as error:
            self._last_error = error
            return ""
        return self.samples[-1]

    def _keeps(self, messages: Sequence[Message], **traits: Any) -> bool:
        text = self._try(messages, **traits)
        return bool(text) and all(str(message.text) in text for message in messages)

    def _learn(self, **traits: Any) -> None:
        self.profile = replace(self.profile, **traits)

    def _probe_content(self) -> None:
        if self._keeps(_turns("user")):
            return
        if self._keeps(_turns("user"), content_as_parts=True):
            self._learn(content_as_parts=True)
        elif not self._try(_turns("user")) and not self._try(_turns("system", "user")):
            raise TemplateError("; ".join([str(self._last_error), *self.template.unknown]))

    def _probe_roles(self) -> None:
        keeps = self._keeps
        roles: list[Role] = ["system"] if keeps(_turns("system", "user")) else []
        # A template that prints whatever role it is given does not thereby know this one.
        if re.search("['\"]developer['\"]", self.template.source) and keeps(
            _turns("developer", "user")
        ):
            roles.append("developer")
        late = [
            role
            for role in roles
            if keeps(_turns(role, role, "user"))
            and keeps(_turns(role, "user", "assistant", role, "user"))
            and keeps(_turns("user", "assistant", role, "user"))
        ]
        always = keeps(_turns("system", "user", "assistant"))
        user, _, follow_up = _turns("user", "assistant", "user")
        self._learn(
            system="never" if "system" not in roles else "always" if always else "before_user",
            roles=frozenset(roles),
            late_roles=frozenset(late),
            takes_system_alone=keeps(_turns("system")),
            alternates=not keeps(_turns("user", "user")) and keeps([user]),
            takes_empty_turns=keeps([user, Message(role="assistant", content=""), follow_up]),
        )
        switches = [
            name
            for name in sorted(self.template.variables)
            if re.search("think|reason", name)
            and not re.search("effort|budget", name)
            and (on := self._try([user], {name: True}))
            and self._try([user], {name: False}) not in ("", on)
        ]
        self._learn(switches=tuple(switches))

    def _probe_tools(self) -> None:
        self.with_tools = self._try(_turns("user"), {"tools": [SAMPLE_TOOL]})
        if SAMPLE_CALL.name not in self.with_tools:
            self._learn(reads_tools=False)
            return
        self._tools = [SAMPLE_TOOL]
        self._learn(
            takes_system_alone=self.profile.takes_system_alone and self._keeps(_turns("system"))
        )
        bare = {"type": "function", "function": {"name": SAMPLE_CALL.name}}
        self._learn(needs_tool_descriptions=not self._try(_turns("user"), {"tools": [bare]}))

    def _exchange(self, *calls: ToolCall, **fields: Any) -> list[Message]:
        results = [
            Message(role="tool", content=f"Probe-result-{c.id}", tool_call_id=c.id) for c in calls
        ]
        turn = Message(role="assistant", tool_calls=list(calls), **{"content": ""} | fields)
        return [*_turns("user"), turn, *results]

    def _probe_calls(self) -> None:
        as_text = ToolCall(
            id=SAMPLE_CALL.id, name=SAMPLE_CALL.name, arguments=json.dumps(SAMPLE_CALL.arguments)
        )
        with_object, object_form = self._best_rendering(SAMPLE_CALL)
        with_string, string_form = self._best_rendering(as_text)
        takes_string = str(as_text.arguments) in with_string
        if with_object and not (takes_string and repr(SAMPLE_CALL.arguments) in with_object):
            either = takes_string and with_string == with_object
            self._learn(arguments="either" if either else "object", no_content=object_form)
        elif takes_string:
            self._call, with_object = as_text, with_string
            self._learn(arguments="string", no_content=string_form)
        else:
            self._learn(renders_calls=False)
            return
        call = self._call
        self.with_call = with_object.partition(str(_turns("user")[0].text))[2]
        second = ToolCall(id="z9Y8x7W6v", name="probe_other", arguments=call.arguments)
        long_id = ToolCall(id="call_0123456789abcdef", name=call.name, arguments=call.arguments)
        self._learn(
            text_beside_calls="Probe-text"
            in self._try(self._exchange(call) + self._exchange(call, content="Probe-text")[1:]),
            parallel_calls=second.name in self._try(self._exchange(call, second)),
            short_ids=not self._try(self._exchange(long_id)),
            prints_call_ids=call.id in self._try(self._exchange(call)[:2]),
        )

    def _best_rendering(self, call: ToolCall) -> tuple[str, str]:
        """The shortest: the others have the word None in them, or an empty extra turn."""
        tried = [
            (self._try(self._exchange(call), no_content=form), form)
            for form in ("empty", "null", "absent")
        ]
        shown = [(text, form) for text, form in tried if "Probe-value" in text]
        return min(shown, key=lambda pair: len(pair[0]), default=("", "empty"))

    def _probe_results(self) -> None:
        orphans = self._keeps(_turns("user", "assistant", "tool", "tool"))
        answers = self._keeps(self._exchange(self._call)) if self.profile.renders_calls else orphans
        self._learn(renders_results=answers, orphan_results=orphans)

    def _probe_images(self) -> None:
        def with_image(messages: list[Message], index: int) -> tuple[str, str]:
            """The prompt without an image in that message, and with one."""
            before = self._try(messages)
            image = ImagePart("", "")
            messages[index].content = [TextPart(str(messages[index].text)), image]
            return before, self._try(messages)

        plain, shown = with_image(_turns("user"), 0)
        tags = set(re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]", shown))
        placeholders = [tag for tag in tags if tag not in plain]
        trials = {
            "system": (_turns("system", "user"), 0),
            "developer": (_turns("developer", "user"), 0),
            "assistant": (_turns("user", "assistant", "user"), 1),
            "tool": (self._exchange(self._call), 2),
        }
        shows = (
            role
            for role, trial in trials.items()
            if any(tag in with_image(*trial)[1] for tag in placeholders[:1])
        )
        self._learn(image_roles=frozenset(shows))

    def _probe_response_format(self) -> None:
        schema = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
        for shape in get_args(FormatShape) if VARIABLE in self.template.source else ():
            if '"probe_key"' in self._try(_turns("user"), {VARIABLE: spell_format(shape, schema)}):
                self._learn(response_format=shape)
                return

    def _probe_reasoning(self) -> None:
        thinking = dict.fromkeys(self.profile.switches, True)
        thought = "Probe-thought"
        last = [*_turns("user"), Message(role="assistant", content="Probe-text", reasoning=thought)]
        in_loop = self._exchange(self._call, reasoning=thought)
        for key in ("reasoning_content", "reasoning", "thinking", THINKING_PART):
            shown = self._try(in_loop, thinking, reasoning_key=key)
            shown += self._try(last, thinking | {"add_generation_prompt": False}, reasoning_key=key)
            # A template that prints a list of parts as it is has not read this one.
            if thought in shown and not re.search(f"['\"]{thought}['\"]}}", shown):
                both = self._exchange(self._call, reasoning=thought, content="Probe-text")
                beside = bool(self._try(both, thinking, reasoning_key=key))
                self._learn(reasoning_key=key, reasoning_beside_text=beside)
                return

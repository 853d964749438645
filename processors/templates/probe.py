"""Finds a template's profile by rendering sample conversations and seeing what comes through."""

import re
from collections.abc import Mapping
from typing import get_args

from tokenlane.pipeline.image import ImagePart
from tokenlane.pipeline.request import Message, Role, TextPart
from tokenlane.processors.templates.effort import VARIABLE as EFFORT_VARIABLE
from tokenlane.processors.templates.effort import probe_effort
from tokenlane.processors.templates.probed_template import (
    ProbedTemplate,
    turns,
)
from tokenlane.processors.templates.profile import THINKING_PART
from tokenlane.processors.templates.renderer import TemplateError
from tokenlane.processors.templates.response_format import VARIABLE, FormatShape, spell_format
from tokenlane.processors.templates.tool_probes import probe_calls, probe_results, probe_tools

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "tool_plan")


def probe(source: str, special_tokens: Mapping[str, str]) -> ProbedTemplate:
    """Raises `TemplateError` if the template cannot render even one user message."""
    probed = ProbedTemplate(source, special_tokens)
    _probe_content(probed)
    _probe_roles(probed)
    _probe_thinking(probed)
    probe_tools(probed)
    probe_calls(probed)
    probe_results(probed)
    _probe_reasoning(probed)
    _probe_images(probed)
    _probe_response_format(probed)
    return probed


def _probe_content(probed: ProbedTemplate) -> None:
    user = turns("user")
    if not probed.attempt(user):
        failure = probed.last_error
        probed.learn(takes_null_tools=False)
        probed.learn(takes_null_tools=not probed.attempt(user))
        probed.last_error = failure
    if not probed.keeps(user) and probed.keeps(user, content_as_parts=True):
        probed.learn(content_as_parts=True)
    if not probed.attempt(user) and not probed.attempt(turns("system", "user")):
        raise TemplateError("; ".join([probed.last_error, *probed.template.unknown]))
    exchange = turns("user", "assistant", "user")
    for key in () if probed.attempt(exchange) else _REASONING_KEYS:
        if probed.attempt(exchange, reasoning_key=key, needs_reasoning=True):
            probed.learn(reasoning_key=key, needs_reasoning=True)
            return


def _probe_roles(probed: ProbedTemplate) -> None:
    keeps = probed.keeps
    roles: list[Role] = ["system"] if keeps(turns("system", "user")) else []
    # A template that prints whatever role it is given does not thereby know this one.
    if re.search("['\"]developer['\"]", probed.template.source) and keeps(
        turns("developer", "user")
    ):
        roles.append("developer")
    late = [
        role
        for role in roles
        if keeps(turns(role, role, "user"))
        and probed.keeps_in_order(turns(role, "user", "assistant", role, "user"))
        and probed.keeps_in_order(turns("user", "assistant", role, "user"))
    ]
    always = keeps(turns("system", "user", "assistant"))
    no_user = turns(*roles[:1], "assistant")
    user, _, follow_up = turns("user", "assistant", "user")
    probed.learn(
        system="never" if "system" not in roles else "always" if always else "before_user",
        roles=frozenset(roles),
        late_roles=frozenset(late),
        takes_system_alone=keeps(turns("system")),
        needs_user=not probed.attempt(no_user),
        alternates=not keeps(turns("user", "user")) and keeps([user]),
        takes_empty_turns=keeps([user, Message(role="assistant", content=""), follow_up]),
    )


def _probe_thinking(probed: ProbedTemplate) -> None:
    (user,) = turns("user")
    switches = [
        name
        for name in sorted(probed.template.variables)
        if re.search("think|reason", name)
        and not re.search("effort|budget|strength|level", name)
        and (on := probed.attempt([user], {name: True}))
        and probed.attempt([user], {name: False}) not in ("", on)
    ]
    thinking = dict.fromkeys(switches, True)
    efforts = (
        probe_effort(name, probed.template.source, lambda x: probed.attempt([user], thinking | x))
        for name in sorted(filter(EFFORT_VARIABLE.fullmatch, probed.template.variables))
    )
    known = (x._replace(off_by_default=False) if switches else x for x in efforts if x)
    probed.learn(switches=tuple(switches), efforts=tuple(known))


def _probe_reasoning(probed: ProbedTemplate) -> None:
    thinking = dict.fromkeys(probed.profile.switches, True)
    thought = "Probe-thought"
    last = [*turns("user"), Message(role="assistant", content="Probe-text", reasoning=thought)]
    in_loop = probed.exchange(probed.call, reasoning=thought)
    for key in (*_REASONING_KEYS, THINKING_PART):
        shown = probed.attempt(in_loop, thinking, reasoning_key=key)
        shown += probed.attempt(
            last, thinking | {"add_generation_prompt": False}, reasoning_key=key
        )
        # A template that prints a list of parts as it is has not read this one.
        if thought in shown and not re.search(f"['\"]{thought}['\"]}}", shown):
            both = probed.exchange(probed.call, reasoning=thought, content="Probe-text")
            beside = bool(probed.attempt(both, thinking, reasoning_key=key))
            probed.learn(reasoning_key=key, reasoning_beside_text=beside)
            return


def _probe_images(probed: ProbedTemplate) -> None:
    def with_image(messages: list[Message], index: int) -> tuple[str, str]:
        """The prompt without an image in that message, and with one."""
        before = probed.attempt(messages)
        image = ImagePart("", "")
        messages[index].content = [TextPart(str(messages[index].text)), image]
        return before, probed.attempt(messages)

    plain, shown = with_image(turns("user"), 0)
    tags = set(re.findall(r"<[^<>\s]+>|\[[A-Z_]+\]", shown))
    placeholders = [tag for tag in tags if tag not in plain]
    trials = {
        "system": (turns("system", "user"), 0),
        "developer": (turns("developer", "user"), 0),
        "assistant": (turns("user", "assistant", "user"), 1),
        "tool": (probed.exchange(probed.call), 2),
    }
    shows = (
        role
        for role, trial in trials.items()
        if any(tag in with_image(*trial)[1] for tag in placeholders[:1])
    )
    probed.learn(image_roles=frozenset(shows))


def _probe_response_format(probed: ProbedTemplate) -> None:
    schema = {"type": "object", "properties": {"probe_key": {"type": "string"}}}
    for shape in get_args(FormatShape) if VARIABLE in probed.template.source else ():
        if '"probe_key"' in probed.attempt(turns("user"), {VARIABLE: spell_format(shape, schema)}):
            probed.learn(response_format=shape)
            return

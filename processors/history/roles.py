"""Instructions and the order of turns."""

from tokenlane.pipeline.prompt import join_texts
from tokenlane.pipeline.request import INSTRUCTING_ROLES, Message
from tokenlane.processors.templates.profile import Profile


def results_first(messages: list[Message]) -> list[Message]:
    """Instructions that stand between calls and their results go after those."""
    ordered: list[Message] = []
    for message in messages:
        place = len(ordered)
        while message.role == "tool" and place and ordered[place - 1].role in INSTRUCTING_ROLES:
            place -= 1
        ordered.insert(place or len(ordered), message)
    return ordered


def fit_instructions(messages: list[Message], profile: Profile) -> list[Message]:
    kept: list[Message] = []
    for message in messages:
        allowed = profile.late_roles if kept else profile.roles
        if message.role == "developer" and "developer" not in allowed:
            message.role = "system"
        if kept and message.role == "system" and "system" not in allowed:
            if kept[-1].role in INSTRUCTING_ROLES:
                kept[-1].content = join_texts("\n\n", kept[-1].text, message.text)
                continue
            message.role = "user"  # Moved to the top, it would change the prompt's cached start.
        kept.append(message)
    spoken = [place for place, each in enumerate(kept) if each.role not in INSTRUCTING_ROLES]
    if profile.needs_user and spoken and not any(each.role == "user" for each in kept):
        kept.insert(spoken[0], Message(role="user", content=" "))
    alone = len(kept) == 1 and not profile.takes_system_alone
    if kept[0].role != "system" or (profile.system == "always" and not alone):
        return kept
    if profile.system == "before_user" and kept[-1].role == "user":
        return kept
    system, *rest = kept
    users = [message for message in rest if message.role == "user"]
    if profile.system == "before_user" and users:
        host = users[-1]
    elif rest and rest[0].role == "user":
        host = rest[0]
    else:
        rest.insert(0, host := Message(role="user"))
    host.content = join_texts("\n\n", system.text, host.text)
    return rest


def fit_turns(messages: list[Message], profile: Profile) -> list[Message]:
    """Templates that demand alternation do not count calls and their results as turns."""
    fitted: list[Message] = []
    last_turn = "assistant"
    for message in messages:
        if profile.alternates and message.role in ("user", "assistant"):
            is_turn = not message.tool_calls
            if is_turn and fitted and fitted[-1].role == message.role and not fitted[-1].tool_calls:
                fitted[-1].content = join_texts("\n\n", fitted[-1].text, message.text)
                continue
            if message.role == last_turn:
                last_turn = "user" if message.role == "assistant" else "assistant"
                fitted.append(Message(role="user" if last_turn == "user" else "assistant"))
            last_turn = message.role if is_turn else last_turn
        fitted.append(message)
    for message in fitted:
        message.content = message.text
        if message.role == "assistant" and not (message.content or message.tool_calls):
            message.content = "" if profile.takes_empty_turns else " "
    return fitted

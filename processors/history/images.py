"""Images in messages whose role the template shows none for."""

from tokenlane.pipeline.prompt import MarkedText, join_texts
from tokenlane.pipeline.request import Message
from tokenlane.processors.templates.profile import Profile


def fit_images(messages: list[Message], profile: Profile) -> list[Message]:
    """They move to a user message right after, but never between a call and its results."""
    fitted: list[Message] = []
    moved: MarkedText | None = None
    for message in messages:
        if moved and message.role == "user":
            message.content, moved = join_texts("", moved, message.text), None
        elif moved and message.role == "assistant":
            fitted.append(Message(role="user", content=moved))
            moved = None
        if message.image_parts() and message.role not in ("user", *profile.image_roles):
            text = message.text
            assert isinstance(text, MarkedText)
            moved = MarkedText(
                (*(moved.spans if moved else ()), *(s for s in text.spans if s.image))
            )
            message.content = MarkedText(tuple(span for span in text.spans if not span.image))
        fitted.append(message)
    return [*fitted, Message(role="user", content=moved)] if moved else fitted

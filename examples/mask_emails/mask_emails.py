import re

from tokenlane import InputProcessor, InputRequest, OutputProcessor, Replacing

EMAIL = re.compile(r"[\w.+-]{1,64}@[\w-]+(\.[\w-]+)+")


class MaskEmails(InputProcessor):
    """Hides e-mail addresses from the model."""

    def process(self, request: InputRequest) -> None:
        masks = request.state["emails"] = {}

        def mask(found: re.Match[str]) -> str:
            return masks.setdefault(found[0], f"person{len(masks) + 1}@masked.invalid")

        request.rewrite_text(lambda text: EMAIL.sub(mask, text))


class RestoreEmails(OutputProcessor):
    """Puts the addresses back in the reply."""

    def open(self, request: InputRequest) -> Replacing:
        return Replacing({mask: email for email, mask in request.state.get("emails", {}).items()})

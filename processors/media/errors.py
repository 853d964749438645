"""A fault in one picture, sound or file."""

from tokenlane.pipeline.errors import RequestError


class BadMedia(Exception):
    """The message completes "Invalid `part`: ..."."""

    code: str | None = None

    def refusal(self, param: str) -> RequestError:
        return RequestError(f"Invalid `{param}`: {self}.", param=param, code=self.code)

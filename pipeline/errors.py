"""The failures that have a message fit for a client or an operator."""


class ConfigError(Exception):
    """A deployment cannot start. The message names the cause and is shown without a traceback."""


class RequestError(Exception):
    """A request is refused. `param` names the field at fault."""

    def __init__(
        self, message: str, *, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


class ServerError(RequestError):
    """A valid request could not be served."""

    def __init__(self, message: str, *, code: str | None = None, status: int = 500) -> None:
        super().__init__(message, code=code, status=status)


class PluginMistake(TypeError):
    """A plugin broke its contract. The message quotes no request, so it is always shown."""


class PromptTooLong(RequestError):
    """Found before all of it was tokenized."""

    def __init__(self, param: str, limit: int) -> None:
        super().__init__(
            f"The maximum context length is {limit} tokens, but `{param}` has far more.",
            param=param,
            code="context_length_exceeded",
        )

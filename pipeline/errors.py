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


class ContextOverflow(RequestError):
    """Clients such as litellm know it by its first words, so they never vary."""

    def __init__(self, limit: int, cause: str, param: str | None = None) -> None:
        message = f"This model's maximum context length is {limit} tokens, but {cause}."
        super().__init__(message, param=param, code="context_length_exceeded")


class PromptTooLong(ContextOverflow):
    """Found before all of it was tokenized."""

    def __init__(self, param: str, limit: int) -> None:
        super().__init__(limit, f"`{param}` has far more", param)

"""Why a call got no answer."""


class ApiError(Exception):
    """Its message is meant for the caller, and `status` is its HTTP status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class RequestError(ApiError, ValueError):
    """The request is at fault."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message, status)


class ContextOverflowError(RequestError):
    """The request needs at least `tokens`, and `limit` fit. Agents match this wording to compact their history."""

    def __init__(self, cause: str, tokens: int, limit: int) -> None:
        super().__init__(f"This model's maximum context length is {limit} tokens. {cause}")
        self.cause, self.tokens, self.limit = cause, tokens, limit


class TooManyTokensError(RequestError):
    """A text is over the tokenizer's own limit."""


class ServerError(ApiError, RuntimeError):
    """The server is at fault, busy or stopping."""

    def __init__(self, message: str, status: int = 503) -> None:
        super().__init__(message, status)

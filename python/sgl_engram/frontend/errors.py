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


class ServerError(ApiError, RuntimeError):
    """The server is at fault, busy or stopping."""

    def __init__(self, message: str, status: int = 503) -> None:
        super().__init__(message, status)

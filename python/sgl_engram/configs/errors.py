"""The error that users see without a traceback."""


class StartupError(Exception):
    """The server cannot start as asked. The message names the cause."""

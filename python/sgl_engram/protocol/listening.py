"""Taking a TCP port."""

import resource
import socket

from sgl_engram.configs.errors import StartupError

# After this the kernel ends a connection whose peer takes nothing, and so frees what waits for it.
UNREAD_SECONDS: float = 300


def allow_many_connections() -> None:
    """Each takes a file, and most systems start a process with a limit of 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def listen(host: str, port: int, backlog: int | None = None) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=backlog)
    except (OSError, UnicodeError, OverflowError) as error:
        raise StartupError(f"Cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(UNREAD_SECONDS * 1000))
    return listener

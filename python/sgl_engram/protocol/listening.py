"""Taking a TCP port."""

import socket

from sgl_engram.configs.errors import StartupError


def listen(host: str, port: int, backlog: int | None = None) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=backlog)
    except (OSError, UnicodeError, OverflowError) as error:
        raise StartupError(f"Cannot listen on {host}, port {port}: {error}") from None

"""Refusing requests that a web page makes a browser send, directly or by DNS rebinding.

Starlette's CORS middleware only hides the response, and still runs the request. Its host middleware refuses health
checks that send no `Host`, and names no cause. So these two checks are ours.
"""

import contextlib
import ipaddress
import socket

from starlette.datastructures import Headers

from sgl_engram.configs.allowed_hosts import AllowedHosts, parse_origins
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.errors import RequestError


class CrossSiteGuard:
    def __init__(self, args: ServerArgs) -> None:
        self.origins = parse_origins(args.allowed_origins or "")
        self._has_key = args.api_key is not None
        self._hosts = AllowedHosts(args.allowed_hosts or "", "--allowed-hosts")
        self._own_name = args.host.lower() if _is_loopback(args.host) else None
        self._checks_host = bool(args.allowed_hosts or (self._own_name and not self._has_key))

    def check(self, headers: Headers, method: str, is_admin: bool) -> None:
        host = headers.get("host", "").lower()
        name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).removesuffix(".")
        is_known = name == self._own_name or name.endswith(".localhost") or self._hosts.admits(name)
        if self._checks_host and host and not is_known:
            raise RequestError(f"The host {ascii(name[:100])[1:-1]} is neither local nor in --allowed-hosts.", 403)
        if "*" in self.origins:
            return
        if (origin := headers.get("origin")) is not None:
            # After DNS rebinding a foreign page has the server's origin, but it has no key.
            is_own = origin.lower().partition("://")[2] == host and (is_known or self._has_key)
            if not (host and is_own) and origin.lower() not in self.origins:
                raise RequestError(f"The origin {ascii(origin[:100])[1:-1]} is not in --allowed-origins.", 403)
        elif _is_cross_site(headers, is_admin and method in ("GET", "HEAD")):
            referrer = "/".join(headers.get("referer", "").lower().split("/")[:3])
            if referrer not in self.origins:
                raise RequestError("The request comes from a web page that is not in --allowed-origins.", 403)


def _is_cross_site(headers: Headers, is_admin_get: bool) -> bool:
    """For a request without `Origin`, as a link or an image sends it."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    if "authorization" in headers or "x-api-key" in headers:  # a page cannot add these without sending `Origin`
        return False
    # Over plain HTTP to another machine a browser says nothing of the page, so it may not change the server by GET.
    return is_admin_get and ("referer" in headers or headers.get("user-agent", "").startswith("Mozilla/"))


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(OSError, UnicodeError):  # `listen` reports a bad host
        return ipaddress.ip_address(socket.getaddrinfo(host.strip("[]"), 0)[0][4][0]).is_loopback
    return False

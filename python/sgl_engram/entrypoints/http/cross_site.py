"""Refusing requests that a web page makes a browser send, directly or by DNS rebinding.

Starlette's CORS middleware only hides the response, and still runs the request. Its host middleware refuses health
checks that send no `Host`, and names no cause. So these two checks are ours.
"""

import contextlib
import ipaddress
import socket

from starlette.datastructures import Headers
from starlette.requests import Request

from sgl_engram.configs.allowed_hosts import AllowedHosts, parse_origins
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.errors import RequestError


class CrossSiteGuard:
    def __init__(self, args: ServerArgs) -> None:
        self.origins = parse_origins(args.allowed_origins or "")
        self._has_key = args.api_key is not None
        self._has_admin_key = self._has_key or args.admin_api_key is not None
        self._hosts = AllowedHosts(args.allowed_hosts or "", "--allowed-hosts")
        self._own_name = args.host.lower() if _is_loopback(args.host) else None
        self._checks_host = bool(args.allowed_hosts or (self._own_name and not self._has_key))

    def check(self, request: Request, is_admin: bool) -> None:
        headers, host = request.headers, request.headers.get("host", "").lower()
        name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).removesuffix(".")
        is_known = self._knows(name, request)
        if self._checks_host and host and not is_known:
            raise RequestError(f"The host {ascii(name[:100])[1:-1]} is neither local nor in --allowed-hosts.", 403)
        if "*" in self.origins:
            return
        if (origin := headers.get("origin")) is not None:
            # After DNS rebinding a foreign page has the server's origin, but it has no key.
            is_own = origin.lower().partition("://")[2] == host and (is_known or self._has_key)
            if not (host and is_own) and origin.lower() not in self.origins:
                raise RequestError(f"The origin {ascii(origin[:100])[1:-1]} is not in --allowed-origins.", 403)
        elif "/".join(headers.get("referer", "").lower().split("/")[:3]) not in self.origins:
            self._check_without_origin(headers, is_admin and request.method in ("GET", "HEAD"))

    def _knows(self, name: str, request: Request) -> bool:
        # SGLang's benchmarks dial 0.0.0.0. So can a page, and its browser then sends no Sec-Fetch-Site.
        if name in ("0.0.0.0", "::"):
            return self._hosts.admits(name) or not _is_browser(request.headers)
        own_address, _ = request.scope.get("server") or (None, None)  # which routers and health probes dial
        return name in (self._own_name, own_address) or name.endswith(".localhost") or self._hosts.admits(name)

    def _check_without_origin(self, headers: Headers, is_admin_get: bool) -> None:
        """As a link or an image sends it, or a script after DNS rebinding."""
        site = headers.get("sec-fetch-site")
        if site and site not in ("same-origin", "none"):
            raise RequestError("The request comes from a web page that is not in --allowed-origins.", 403)
        # Over plain HTTP to another machine a browser says nothing of the page, so it may not change the server by GET.
        if not site and is_admin_get and not self._has_admin_key and _is_browser(headers):
            raise RequestError("This GET may come from a web page that is not in --allowed-origins. Send a POST.", 403)


def _is_browser(headers: Headers) -> bool:
    return "referer" in headers or headers.get("user-agent", "").startswith("Mozilla/")


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(OSError, UnicodeError):  # `listen` reports a bad host
        return ipaddress.ip_address(socket.getaddrinfo(host.strip("[]"), 0)[0][4][0]).is_loopback
    return False

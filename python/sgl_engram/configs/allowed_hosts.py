"""Lists of hosts and of web origins, as flags give them."""

import ipaddress
import re

from sgl_engram.configs.errors import StartupError

_NO_TRANSFER = "2.2.2.2"  # SGLang's marker for a request that has no prefill half
_NAME = re.compile(r"[\w.-]*[a-z][\w.-]*")
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[\w.:\[\]-]*", re.ASCII)


class AllowedHosts:
    """Loopback, and the names, addresses and networks in a list. --allowed-hosts also takes `*`."""

    def __init__(self, listed: str, flag: str = "--disaggregation-allowed-hosts") -> None:
        self._names: set[str] = set()
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        for entry in [*listed.lower().replace(",", " ").split(), "localhost", "127.0.0.0/8", "::1"]:
            if _NAME.fullmatch(entry) or (entry == "*" and flag == "--allowed-hosts"):
                self._names.add(entry.removesuffix("."))
                continue
            try:
                self._networks.append(ipaddress.ip_network(entry, strict=False))
            except ValueError:
                raise StartupError(f"{flag} takes names, addresses and networks, not {entry!r}.") from None

    def admits(self, host: str) -> bool:
        if "*" in self._names:
            return True
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host.lower().removesuffix(".") in self._names
        return host != _NO_TRANSFER and any(address in network for network in self._networks)


def parse_origins(listed: str) -> list[str]:
    """As browsers send them: in lower case, and with no default port or final slash."""
    origins = [re.sub(r"(?<![:/])/$", "", entry) for entry in listed.lower().replace(",", " ").split()]
    if invalid := [origin for origin in origins if not _ORIGIN.fullmatch(origin)]:
        raise StartupError(
            f"--allowed-origins takes `*` and origins such as http://localhost:3000, not {invalid[0]!r}."
        )
    return [
        origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")) for origin in origins
    ]

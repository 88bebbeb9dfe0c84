"""The hosts that a decode server may dial."""

import ipaddress
import re

from sgl_engram.configs.errors import StartupError

_NO_TRANSFER = "2.2.2.2"  # SGLang's marker for a request that has no prefill half
_NAME = re.compile(r"[\w.-]*[a-z][\w.-]*")


class AllowedHosts:
    """Loopback, and the names, addresses and networks in a list."""

    def __init__(self, listed: str) -> None:
        self._names: set[str] = set()
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        for entry in [*listed.lower().replace(",", " ").split(), "localhost", "127.0.0.0/8", "::1"]:
            if _NAME.fullmatch(entry):
                self._names.add(entry)
                continue
            try:
                self._networks.append(ipaddress.ip_network(entry, strict=False))
            except ValueError:
                raise StartupError(
                    f"--disaggregation-allowed-hosts takes names, addresses and networks, not {entry!r}."
                ) from None

    def admits(self, host: str) -> bool:
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return host.lower() in self._names
        return host != _NO_TRANSFER and any(address in network for network in self._networks)

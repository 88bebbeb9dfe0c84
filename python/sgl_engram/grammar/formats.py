"""The string formats of JSON Schema that grammars enforce, as regular expressions."""

from collections.abc import Iterator

_DATE = (
    r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29"
)
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_CLOCK_DURATION = r"T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[A-Za-z\d]([A-Za-z\d-]{0,61}[A-Za-z\d])?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"


def _ipv6() -> Iterator[str]:
    """Eight groups, or seven at most around `::`. An IPv4 address at the end counts as two."""
    yield f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})"
    for before in range(8):
        endings = [f"({_GROUP}:){{0,{6 - before}}}{_GROUP}"] * (before < 7)
        endings += [f"({_GROUP}:){{0,{5 - before}}}{_IPV4}"] * (before < 6)
        yield f"{':'.join([_GROUP] * before)}::({'|'.join(endings)})?"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})[Tt]{_TIME}",
    "duration": rf"P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)({_CLOCK_DURATION})?|{_CLOCK_DURATION})",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": "|".join(_ipv6()),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[A-Za-z][A-Za-z\d+.-]*:([\w.~:/?#\[\]@!$&'()*+,;=-]|%{_HEX}{{2}})*",
}

"""The `bootstrap_*` fields, by which a router tells the prefill and decode halves of a request where to meet."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.requests import checked
from sgl_engram.protocol.messages import BootstrapRoom

DEFAULT_PORT = 8998

Host = Annotated[str, Meta(max_length=255)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Column = Meta(max_length=2**16)
Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class _Bootstrap(Struct):
    bootstrap_room: Number | Annotated[list[Number], Column] | None = None
    bootstrap_host: Host | Annotated[list[Host], Column] | None = None
    bootstrap_port: Port | Annotated[list[Port | None], Column] | None = None


BOOTSTRAP_FIELDS = frozenset(_Bootstrap.__struct_fields__)


class BootstrapInfo:
    """A request's rooms: none on a whole server, and otherwise one for all, for each prompt or for each sample."""

    def __init__(self, fields: Mapping[str, Any], mode: str) -> None:
        given = checked({name: fields.get(name) for name in BOOTSTRAP_FIELDS}, _Bootstrap)
        if mode == "null" and (given.bootstrap_room not in (None, []) or given.bootstrap_host):
            raise RequestError("`bootstrap_room` and `bootstrap_host` need a server with --disaggregation-mode.")
        if mode != "null" and (given.bootstrap_room in (None, []) or not given.bootstrap_host):
            raise RequestError(
                f"This is a {mode} server, so a request needs `bootstrap_room` and `bootstrap_host`. "
                "Send it through a router, which adds them."
            )
        self.rooms = [] if mode == "null" else _rooms(given)
        self.taken = False  # whether the scheduler's side has them, and so will tell the other half of any ending

    def per_sample(self, counts: list[int]) -> list[BootstrapRoom]:
        """One room for each sample, given how many samples each prompt has."""
        samples, given = sum(counts), len(self.rooms)
        if given in (0, samples):
            return self.rooms
        if given not in (1, len(counts)):
            raise RequestError(f"The request has {given} bootstrap rooms for {len(counts)} prompts, {samples} samples.")
        shares = zip(self.rooms, [samples] if given == 1 else counts, strict=True)
        self.rooms = [replace(room, index=index) for room, count in shares for index in range(count)]
        return self.rooms


def _rooms(given: _Bootstrap) -> list[BootstrapRoom]:
    numbers = given.bootstrap_room if isinstance(given.bootstrap_room, list) else [given.bootstrap_room]
    if len(set(numbers)) < len(numbers):
        raise RequestError("`bootstrap_room` names a room twice.")
    columns = {
        name: value if isinstance(value, list) else [value] * len(numbers) for name, value in asdict(given).items()
    }
    for name, column in columns.items():
        if len(column) != len(numbers):
            raise RequestError(f"`{name}` has {len(column)} entries, but `bootstrap_room` has {len(numbers)}.")
    return [
        BootstrapRoom(number, host, port or DEFAULT_PORT) for number, host, port in zip(*columns.values(), strict=True)
    ]

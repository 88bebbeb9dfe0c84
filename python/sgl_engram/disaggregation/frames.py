"""What a decode server and a prefill server send on their one connection.

    prefill: Challenge       Welcome
    decode:            Hello

Hand-offs are then multiplexed, each under the id that decode gave it:

    prefill:      Matched       Begin, then Chunk and Results until one has a finish
    decode:  Open         Start                                                      Done

Either side may end a hand-off with `Abort`, or the connection with `Close`. Prefill repeats `Begin` to start over.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sgl_engram.protocol.messages import Output

VERSION = 2
CHUNK_BYTES = 4 << 20

Count = Annotated[int, Meta(ge=0)]
RoomKey = tuple[int, int]  # a bootstrap room's number and index
Status = Literal[400, 500, 502, 503, 504] | None  # for the clients of both halves; None is an abort


class WeightStamp(Struct, frozen=True):
    digest: str  # of every tensor
    version: str  # the operator's label


class Challenge(Struct, tag=True):
    version: int
    nonce: bytes


class Hello(Struct, tag=True):
    nonce: bytes
    proof: bytes
    settings: dict[str, str]  # what both servers must agree on, each under its name for an error message
    wanted: list[str]  # the names of the pools and rings that this side keeps


class Welcome(Struct, tag=True):
    proof: bytes


class Ping(Struct, tag=True):
    """The heartbeat."""

    paused: bool  # or updating its weights


class Close(Struct, tag=True):
    message: str
    status: Status


class Open(Struct, tag=True):
    id: int
    room: RoomKey
    digests: dict[str, bytes]  # of what the two halves of one request must agree on


class Reject(Struct, tag=True):
    """In place of `Open`: decode's front has refused the request."""

    room: RoomKey
    message: str
    status: Status


class Matched(Struct, tag=True):
    """Both halves of the request have come."""

    id: int


class Start(Struct, tag=True):
    """Flow control: decode has set staging memory aside for this prompt's state."""

    id: int


class Begin(Struct, tag=True):
    """These weights compute all that follows. It replaces whatever came before."""

    id: int
    weights: WeightStamp


class RemoteBuffer(Struct):
    """Where NIXL can read a chunk."""

    agent: bytes
    address: Count
    gpu: Count | None
    ticket: bytes  # to be sent back once it has been read


class Chunk(Struct, tag=True):
    """The next bytes of a pool or ring. They follow this frame, unless they are `remote`."""

    id: int
    name: str
    size: Annotated[int, Meta(ge=1, le=CHUNK_BYTES)]
    remote: RemoteBuffer | None = None


class Results(Struct, tag=True):
    id: int
    output: Output


class Done(Struct, tag=True):
    id: int


class Abort(Struct, tag=True):
    id: int
    message: str
    status: Status


Frame = (
    Challenge
    | Hello
    | Welcome
    | Ping
    | Close
    | Open
    | Reject
    | Matched
    | Start
    | Begin
    | Chunk
    | Results
    | Done
    | Abort
)

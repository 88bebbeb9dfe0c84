"""What a prefill and a decode server say on the connection that they open for each request.

    prefill: Challenge        Welcome Matched        Piece and Results, until one has a finish
    decode:            Hello              Start                                           Done

Either may send `Ping` at any time after `Welcome`, and `Refusal` in place of any frame.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sgl_engram.protocol.messages import Output

VERSION = 1

Count = Annotated[int, Meta(ge=0)]
Status = Literal[400, 500, 502, 503, 504] | None  # for the clients of both halves; None is an abort


class Challenge(Struct, tag=True):
    version: int
    nonce: bytes


class Hello(Struct, tag=True):
    nonce: bytes
    proof: bytes
    identity: dict[str, str]  # what both sides must agree on, each under its name for an error message
    room: tuple[int, int]  # its number and seat
    digests: dict[str, bytes]  # digests of what the two halves of one request must agree on; none before a refusal
    wanted: list[str]  # the names of the pools and rings that this side keeps


class Welcome(Struct, tag=True):
    proof: bytes


class Matched(Struct, tag=True):
    """The request's other half is here too."""


class Start(Struct, tag=True):
    """There is room to receive the state, so the prompt may be run."""


class Piece(Struct, tag=True):
    """Consecutive entries of a pool, or positions of a ring in all its layers. The transport brings their bytes."""

    name: str
    start: Count
    stop: Count


class RemoteBuffer(Struct, tag=True):
    """Where NIXL can read the next bytes of a piece."""

    agent: bytes
    address: Count
    gpu: Count | None
    ticket: bytes  # to be sent back once they have been read


class Results(Struct, tag=True):
    output: Output


class Done(Struct, tag=True):
    pass


class Ping(Struct, tag=True):
    pass


class Refusal(Struct, tag=True):
    message: str
    status: Status


Frame = Challenge | Hello | Welcome | Matched | Start | Piece | RemoteBuffer | Results | Done | Ping | Refusal

"""What a prefill and a decode server say on the connection that they open for each request.

    prefill: Challenge        Welcome        Piece and Results, until one has a finish
    decode:            Hello          Start                                           Done

Either may send `Beat` at any time after `Welcome`, and `Refusal` in place of any frame.
"""

from typing import Annotated

from msgspec import Meta, Struct

from sgl_engram.protocol.messages import Output

VERSION = 1

Count = Annotated[int, Meta(ge=0)]


class Challenge(Struct, tag=True):
    version: int
    nonce: bytes


class Hello(Struct, tag=True):
    nonce: bytes
    proof: bytes
    identity: dict[str, str]  # what both sides must agree on, each under its name for an error message
    room: int
    prompt: bytes  # a digest, so that the two halves are known to be of one request
    wanted: list[str]  # the names of the pools and rings that this side keeps


class Welcome(Struct, tag=True):
    proof: bytes


class Start(Struct, tag=True):
    """There is room to receive the state, so the prompt may be run."""


class Piece(Struct, tag=True):
    """Consecutive entries of a pool, or positions of a ring in all its layers. The transport brings their bytes."""

    name: str
    start: Count
    stop: Count


class Results(Struct, tag=True):
    output: Output


class Done(Struct, tag=True):
    pass


class Beat(Struct, tag=True):
    pass


class Refusal(Struct, tag=True):
    message: str


Frame = Challenge | Hello | Welcome | Start | Piece | Results | Done | Beat | Refusal

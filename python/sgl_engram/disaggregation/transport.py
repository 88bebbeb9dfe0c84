"""How the bytes of a piece travel."""

from typing import Protocol

import torch
from torch import Tensor

from sgl_engram.disaggregation.connection import Connection
from sgl_engram.disaggregation.frames import Piece


class Transport(Protocol):
    """It moves bytes between staging tensors, never pools, so no transfer can write to a page that has been reused."""

    @property
    def staging(self) -> torch.device: ...

    async def send(self, connection: Connection, piece: Piece, records: Tensor) -> None: ...

    async def receive(self, connection: Connection, records: Tensor) -> None:
        """Fill `records`, of the piece that has just been announced."""


class TcpTransport:
    """The bytes follow their frame on the same connection."""

    staging = torch.device("cpu")

    async def send(self, connection: Connection, piece: Piece, records: Tensor) -> None:
        await connection.send(piece, bytes_of(records).numpy().data)

    async def receive(self, connection: Connection, records: Tensor) -> None:
        await connection.read_into(bytes_of(records).numpy().data)


def bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)

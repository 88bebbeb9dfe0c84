"""How the bytes of a chunk travel."""

from typing import Protocol

import torch
from torch import Tensor

from sgl_engram.disaggregation.connection import PeerConnection
from sgl_engram.disaggregation.frames import Chunk


class Transport(Protocol):
    """It moves bytes between staging tensors, never pools, so no transfer can write to a page that has been reused."""

    @property
    def staging(self) -> torch.device: ...

    async def send(self, connection: PeerConnection, chunk: Chunk, data: Tensor) -> None: ...

    async def receive(self, connection: PeerConnection, chunk: Chunk, data: Tensor) -> None:
        """Fill `data` with the chunk whose frame has just been read."""


class TcpTransport:
    """The bytes follow their frame on the same connection."""

    staging = torch.device("cpu")

    async def send(self, connection: PeerConnection, chunk: Chunk, data: Tensor) -> None:
        await connection.send_chunk(chunk, data.numpy().data)

    async def receive(self, connection: PeerConnection, _chunk: Chunk, data: Tensor) -> None:
        await connection.read_into(data.numpy().data)

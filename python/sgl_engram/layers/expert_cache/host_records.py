"""Experts in host memory that the device can address."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.units import show_bytes
from sgl_engram.layers.engram.tables.pages import Pages
from sgl_kernel_ext.host.driver import HostAccessError, pin


class HostRecords:
    """A record is one expert's tensors, one after another. `like` has those of some experts, each [experts, ...]."""

    def __init__(self, count: int, like: Sequence[Tensor], device: torch.device) -> None:
        sizes = [tensor[0].nbytes for tensor in like]
        try:
            pages = Pages(count * sum(sizes))
            pages.claim_huge_pages()
            self.memory = pages.memory[: count * sum(sizes)].reshape(count, -1)
            on_host = torch.from_numpy(self.memory)
            visible = pin(self.memory) if device.type == "cuda" else on_host
        except (OSError, HostAccessError) as error:
            raise StartupError(
                f"The experts need {show_bytes(count * sum(sizes))} of pinned host memory, which cannot be had "
                f"({error}). Lower host_experts in --expert-config."
            ) from None

        def split(records: Tensor) -> list[Tensor]:
            fields = zip(records.split(sizes, 1), like, strict=True)
            return [field.view(tensor.dtype).unflatten(1, tensor.shape[1:]) for field, tensor in fields]

        self.for_kernels, self.for_copy_engine = split(visible), split(on_host)

"""A description of a GPU, for compiling kernels where it is absent."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch


@dataclass(frozen=True)
class Gpu:
    """What the choice of kernels and their launches depend on, under torch's names. The default is an H100 or H200."""

    name: str = "NVIDIA H100"
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 132
    shared_memory_per_block_optin: int = 227 << 10

    @classmethod
    def of(cls, device: torch.device) -> Self:
        properties = torch.cuda.get_device_properties(device)
        return cls(**{field.name: getattr(properties, field.name) for field in dataclasses.fields(cls)})

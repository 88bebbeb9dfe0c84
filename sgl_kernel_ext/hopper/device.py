"""What the GPU means for a launch: how many blocks fill it, and which addresses it can load from."""

import functools

import torch
from torch import Tensor


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def aligned(x: Tensor) -> Tensor:
    """The same values, where 16-byte loads can read them."""
    if x.data_ptr() % 16 or any(stride % 8 for stride in x.stride()[:-1]):
        return x.clone(memory_format=torch.contiguous_format)
    return x

"""What launch plans need to know of the GPU."""

import functools

import torch


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)

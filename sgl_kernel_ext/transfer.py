"""Copies between host and device that never make the host wait."""

from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
    host = torch.tensor(values, dtype=dtype)
    return host if device.type == "cpu" else host.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A host copy, which holds its values once the work queued so far is done."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def mark() -> Callable[[], None]:
    """A function that waits for the work queued so far, and for none that is queued later."""
    return torch.cuda.current_stream().record_event().synchronize if torch.cuda.is_initialized() else lambda: None

"""Tables for rotary embedding."""

import math

import torch
from torch import Tensor

from sgl_engram.configs.deepseek_v41 import Yarn
from sgl_kernel_ext.weights import lasting_empty

_POSITIONS_AT_ONCE = 1 << 16


def rope_table(width: int, theta: float, yarn: Yarn | None, positions: int, device: torch.device) -> Tensor:
    """float32 [positions, width / 2, 2]: the cosine and sine of each pair's angle. YaRN changes no magnitudes."""
    frequencies = 1 / theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
    if yarn:

        def pair_that_turns(times: float) -> float:
            return (
                width * math.log(yarn.original_max_position_embeddings / (2 * math.pi * times)) / (2 * math.log(theta))
            )

        low = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
        high = min(math.ceil(pair_that_turns(yarn.beta_slow)), width - 1)
        slowed = ((torch.arange(width // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)
        frequencies = frequencies / yarn.factor * slowed + frequencies * (1 - slowed)
    table = lasting_empty((positions, width // 2, 2), torch.float32, device)
    for start in range(0, positions, _POSITIONS_AT_ONCE):
        part = table[start : start + _POSITIONS_AT_ONCE]
        angles = torch.arange(start, start + len(part), device=device)[:, None] * frequencies.to(device)
        torch.stack([angles.cos(), angles.sin()], -1, out=part)
    return table

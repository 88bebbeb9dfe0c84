"""Attention among the patches of one image."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

# Not cuDNN, which compiles for each new count of patches.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend_patches(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[patches, 3, heads, width] -> [patches, heads * width]. Every patch sees all.

    `cos` and `sin` are float32 [patches, width / 2]. Angle i turns features i and i + width / 2 of queries and keys.
    """

    def rotate(heads: Tensor) -> Tensor:
        first, second = heads.float().chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(qkv.dtype)

    q, k, v = qkv[None].permute(2, 0, 3, 1, 4)
    with sdpa_kernel(_BACKENDS):
        return scaled_dot_product_attention(rotate(q), rotate(k), v)[0].transpose(0, 1).flatten(1)

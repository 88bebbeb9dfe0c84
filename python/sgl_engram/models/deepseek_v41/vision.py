"""The vision tower and its aligner, which turn an image into a span of embeddings."""

import math

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, pad

from sgl_engram.configs.vision import VisionConfig
from sgl_engram.layers.weights import Weights

_EPS = 1e-6


def cut_patches(pixels: Tensor, size: int) -> Tensor:
    """uint8 [height, width, 3] -> bfloat16 [rows, columns, 3 * size * size], in [-1, 1]."""
    values = ((pixels.float() / 255 - 0.5) / 0.5).bfloat16()
    return values.view(len(pixels) // size, size, -1, size, 3).permute(0, 2, 4, 1, 3).flatten(2)


def _affine(weights: Weights, name: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
    return weights.matrix([name], outputs, inputs), weights.plain(f"{name}.bias", "offset", outputs)


class _Block:
    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        width, inner, self._heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self._ops = weights.ops
        self._norm1, self._norm2 = weights.norm("norm1", width), weights.norm("norm2", width)
        self._wqkv, self._wo = (
            _affine(weights, "attn.wqkv", 3 * width, width),
            _affine(weights, "attn.wo", width, width),
        )
        self._w1, self._w2 = weights.matrix(["mlp.w1"], 2 * inner, width), weights.matrix(["mlp.w2"], width, inner)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """x [patches, width]; the angles are [patches, head width / 2]."""
        ops = self._ops
        qkv = linear(ops.rms_norm(x, self._norm1, _EPS), *self._wqkv).view(len(x), 3, self._heads, -1)
        x = x + linear(ops.attend_patches(qkv, cos, sin), *self._wo)
        up = linear(ops.rms_norm(x, self._norm2, _EPS), self._w1)
        return x + linear(ops.swiglu(up, math.inf), self._w2)


class Vision:
    """It takes one image at a time, so an encoding never depends on the batch."""

    def __init__(self, config: VisionConfig, hidden: int, weights: Weights) -> None:
        self._config, tower, width = config, weights / "vision", config.hidden_size
        self._ops = weights.ops
        self._patch_embed = _affine(tower, "patch_embed.proj", width, 3 * config.patch_size**2)
        self._blocks = [_Block(config, tower / "blocks" / index) for index in range(config.num_hidden_layers)]
        self._norm = tower.norm("norm", width)
        self._w1 = _affine(weights, "aligner.w1", hidden, width * config.downsample_ratio**2)
        self._w2 = _affine(weights, "aligner.w2", hidden, hidden)
        self._start, self._newline, self._end = (
            weights.plain(f"image_{name}", "embedding", hidden) for name in ("start", "newline", "end")
        )

    def __call__(self, pixels: Tensor) -> Tensor:
        """A canvas, uint8 [height, width, 3] -> [the span's length, hidden]."""
        cells = self.align(self.tower(cut_patches(pixels, self._config.patch_size)))
        lines = torch.cat([cells, self._newline.expand(len(cells), 1, -1)], 1)
        return torch.cat([self._start[None], lines.flatten(0, 1), self._end[None]])

    def tower(self, patches: Tensor) -> Tensor:
        """[rows, columns, patch] -> [rows, columns, width]."""
        config, (rows, columns, _), device = self._config, patches.shape, patches.device
        count = config.hidden_size // config.num_attention_heads // 4
        frequencies = 1 / config.rope_theta ** (torch.arange(count, device=device) / count)
        places = torch.cartesian_prod(torch.arange(rows, device=device), torch.arange(columns, device=device))
        angles = (places[..., None] * frequencies).flatten(1)
        cos, sin = angles.cos(), angles.sin()
        x = linear(patches.flatten(0, 1).to(self._norm.dtype), *self._patch_embed)
        for block in self._blocks:
            x = block(x, cos, sin)
        return self._ops.rms_norm(x, self._norm, _EPS).view(rows, columns, -1)

    def align(self, features: Tensor) -> Tensor:
        """[rows, columns, width] -> [rows of cells, columns of cells, hidden]."""
        side = self._config.downsample_ratio
        padded = pad(features, (0, 0, 0, -features.shape[1] % side, 0, -len(features) % side))
        cells = padded.unflatten(0, (-1, side)).unflatten(2, (-1, side)).permute(0, 2, 4, 1, 3).flatten(2)
        return linear(gelu(linear(cells, *self._w1)), *self._w2)

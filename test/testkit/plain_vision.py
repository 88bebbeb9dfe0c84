"""The plain model's vision tower and aligner, in float32."""

import math

import torch
import torch.nn.functional as F


def encode_images(config, weights, patches):
    """From patches [..., rows, columns, 3 * patch * patch] to embeddings [..., cells down, cells across, hidden]."""

    def linear(name, x):
        return F.linear(x, weights[name], weights.get(f"{name}.bias"))

    def norm(name, x):
        return F.rms_norm(x, x.shape[-1:], weights[name], 1e-6)

    grid, heads = patches.shape[-3:-1], config.num_attention_heads
    angles = _angles(grid, config.hidden_size // heads, config.rope_theta)
    x = linear("vision.patch_embed.proj", patches.flatten(-3, -2))
    for block in range(config.num_hidden_layers):
        name = f"vision.blocks.{block}"
        q, k, v = linear(f"{name}.attn.wqkv", norm(f"{name}.norm1", x)).unflatten(-1, (3, heads, -1)).unbind(-3)
        scores = torch.einsum("...phd,...qhd->...hpq", _rotate(q, angles), _rotate(k, angles)) / math.sqrt(q.shape[-1])
        x = x + linear(f"{name}.attn.wo", torch.einsum("...hpq,...qhd->...phd", scores.softmax(-1), v).flatten(-2))
        gate, up = linear(f"{name}.mlp.w1", norm(f"{name}.norm2", x)).chunk(2, -1)
        x = x + linear(f"{name}.mlp.w2", F.silu(gate) * up)
    side = config.downsample_ratio
    padded = F.pad(norm("vision.norm", x).unflatten(-2, grid), (0, 0, 0, -grid[1] % side, 0, -grid[0] % side))
    cells = torch.einsum("...iyjxc->...ijcyx", padded.unflatten(-2, (-1, side)).unflatten(-4, (-1, side)))
    return linear("aligner.w2", F.gelu(linear("aligner.w1", cells.flatten(-3))))


def _angles(grid, head_dim, theta):
    """[patches, 1, head_dim / 2]: the first half follows a patch's row, and the second its column."""
    frequencies = (torch.arange(head_dim // 4) * (-4 * math.log(theta) / head_dim)).exp()
    places = torch.stack(torch.meshgrid(*map(torch.arange, grid), indexing="ij"), -1)
    return (places[..., None] * frequencies).reshape(-1, 1, head_dim // 2)


def _rotate(x, angles):
    first, second = x.chunk(2, -1)
    return torch.cat([first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1)

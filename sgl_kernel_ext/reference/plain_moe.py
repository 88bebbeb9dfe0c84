"""Routed experts whose weights are not quantised, beside zero experts, which return their input.

A route is one choice of one row, numbered row * top_k + rank.
"""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor
from torch.nn.functional import linear

from sgl_kernel_ext.reference.moe import NO_EXPERT, Padding, swiglu


@dataclass(frozen=True)
class SortedRoutes:
    """Routes in tiles that each belong to one expert. An expert's tiles are adjacent, its routes in any order."""

    routes: Tensor  # int32 [tiles, routes per tile], padded with the number of routes
    experts: Tensor  # int32 [tiles], ascending; the routes of absent experts may come first, under -1
    used: Tensor  # int32 [1]: how many places of `routes` are in tiles that count. The rest holds anything.


def empty_routes(chosen: Tensor, experts: int) -> SortedRoutes:
    """Room for any choice of this shape, in tiles that suit an expert's mean number of routes."""
    routes = chosen.numel()
    tile = 16 if routes <= 16 * experts else 64 if routes <= 128 * experts else 128
    tiles = min(routes, experts + 1 + routes // tile)
    return SortedRoutes(chosen.new_empty(tiles, tile), chosen.new_empty(tiles), chosen.new_empty(1))


def softmax_scores(x: Tensor, gate: Tensor) -> Tensor:
    return linear(x.float(), gate.float()).softmax(-1)


def softmax_route(
    x: Tensor, gate: Tensor, bias: Tensor, top_k: int, scale: float, padding: Padding
) -> tuple[Tensor, Tensor]:
    """Choose distinct experts, int32 [rows, top_k] ascending, and weigh them, float32 [rows, top_k].

    `gate` [experts, width] is float32 or like x. `bias`, float32 [experts], sways the choice and not the weights. The
    choice is valid even for a row of NaN.
    """
    scores = softmax_scores(x, gate)
    chosen = (scores + bias).topk(top_k).indices.sort().values
    return chosen.masked_fill(padding.mask[:, None], NO_EXPERT).int(), scale * scores.gather(1, chosen)


def sort_routes(chosen: Tensor, experts: int) -> SortedRoutes:
    """Group the routes of `chosen` [rows, top_k] by expert. An id outside range(experts) is an absent expert's."""
    ids, (tiles, tile) = chosen.flatten().long(), empty_routes(chosen, experts).routes.shape
    present = ((ids >= 0) & (ids < experts)).nonzero()[:, 0]
    owners, order = ids[present].sort(stable=True)
    counts = owners.bincount(minlength=experts)
    padding = -counts % tile
    routes = chosen.new_full((tiles * tile,), len(ids))
    routes[torch.arange(len(order), device=ids.device) + (padding.cumsum(0) - padding)[owners]] = present[order].int()
    ends = (counts + padding).cumsum(0)
    tile_owners = torch.searchsorted(ends, torch.arange(tiles, device=ids.device) * tile, right=True)
    return SortedRoutes(routes.view(tiles, tile), tile_owners.int(), ends[-1:].int())


def routes_by_expert(routes: SortedRoutes, count: int) -> dict[int, Tensor]:
    """Each present expert's routes, of `count` in all."""
    tiles = int(routes.used) // routes.routes.shape[1]
    experts, sizes = routes.experts[:tiles].unique_consecutive(return_counts=True)
    groups = zip(experts.tolist(), routes.routes[:tiles].split(sizes.tolist()), strict=True)
    return {expert: group[group < count].long() for expert, group in groups if expert >= 0}


def plain_experts(x: Tensor, routes: SortedRoutes, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Each route's weighted output, [rows, top_k, width]. Kernels leave an absent expert's unwritten; here it is NaN.

    `up` is [experts, 2 * inner, width], with the gate on top, and `down` is [experts, width, inner].
    """
    outputs = x.new_full((weights.numel(), x.shape[1]), torch.nan)
    for expert, own in routes_by_expert(routes, weights.numel()).items():
        inner = swiglu(linear(x[own // weights.shape[1]].float(), up[expert].float()), inf).to(x.dtype)
        outputs[own] = (weights.flatten()[own, None] * linear(inner.float(), down[expert].float())).to(x.dtype)
    return outputs.view(*weights.shape, x.shape[1])


def zero_experts(x: Tensor, chosen: Tensor, weights: Tensor, first: int) -> Tensor:
    """[rows, width] -> the same: the weighted sum of the chosen experts from `first` on."""
    return (x * weights.where(chosen >= first, 0).sum(1, keepdim=True)).to(x.dtype)

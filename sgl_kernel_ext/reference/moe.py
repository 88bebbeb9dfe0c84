"""Routing and experts. An `up` weight stacks w1 (the gate) on top of w3."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from sgl_kernel_ext.formats import q8
from sgl_kernel_ext.reference.expert_cache import Arrivals, copy_experts
from sgl_kernel_ext.reference.linear import worth_widening
from sgl_kernel_ext.weights import Fp4Experts

NO_EXPERT = -1  # as a choice: no rank holds it


@dataclass(frozen=True)
class Router:
    gate: Tensor  # [experts, width]
    bias: Tensor  # float32 [experts]
    image_bias: Tensor  # float32 [experts]
    top_k: int
    scale: float


@dataclass(frozen=True)
class HashRouter:
    gate: Tensor  # [experts, width]
    table: Tensor  # int32 [vocabulary, top_k]: each token's experts, in any order
    scale: float


@dataclass(frozen=True)
class Padding:
    """Padding rows choose `NO_EXPERT`, since each expert that only they chose would cost a pass over its weights."""

    slots: Tensor  # int32 [rows]
    slot: int  # that of the padding rows

    @property
    def mask(self) -> Tensor:
        return self.slots == self.slot


class ExpertOutputs(NamedTuple):
    """The arguments of `sum_experts`."""

    routed: Tensor
    chosen: Tensor
    own: range
    shared: Tensor


@dataclass(frozen=True)
class _Widened(Fp4Experts):
    @functools.cached_property
    def _values(self) -> dict[int, Tensor]:
        return {}

    def values(self, expert: int) -> Tensor:
        if expert not in self._values:
            self._values[expert] = super().values(expert)
        return self._values[expert]

    def resized(self, experts: int) -> Fp4Experts:
        return Fp4Experts(self.codes, self.scales, input_block=self.input_block).resized(experts)


def prepare_experts(weight: Fp4Experts) -> Fp4Experts:
    """The form in which `experts` wants a loaded weight."""
    return _Widened(**vars(weight)) if worth_widening(weight.codes) else weight


def _gate_scores(x: Tensor, gate: Tensor) -> Tensor:
    return softplus(x.float() @ gate.float().T).sqrt()


def _weigh(scores: Tensor, chosen: Tensor, scale: float) -> Tensor:
    scores = scores.gather(1, chosen)
    return scale * scores / (scores.sum(-1, keepdim=True) + 1e-20)


def routing_scores(x: Tensor, router: Router, in_image: Tensor) -> tuple[Tensor, Tensor]:
    """Each expert's score without and with its bias, both float32 [rows, experts]."""
    scores = _gate_scores(x, router.gate)
    return scores, scores + torch.where(in_image[:, None], router.image_bias, router.bias)


def route(x: Tensor, router: Router, in_image: Tensor, padding: Padding) -> tuple[Tensor, Tensor]:
    """Choose distinct experts, int32 [rows, top_k] ascending, and weigh them, float32 [rows, top_k].

    `in_image` is bool [rows]. The choice is valid even for a row of NaN.
    """
    scores, biased = routing_scores(x, router, in_image)
    chosen = biased.topk(router.top_k).indices.sort().values
    return chosen.masked_fill(padding.mask[:, None], NO_EXPERT).int(), _weigh(scores, chosen, router.scale)


def hash_route(x: Tensor, router: HashRouter, ids: Tensor, padding: Padding) -> tuple[Tensor, Tensor]:
    """Like `route`, but the experts are those of the tokens' `ids`, int32 [rows], and the gate only weighs them.

    An expert that a token lists again runs once: the repeat counts in the weights' sum, and becomes `NO_EXPERT`.
    """
    chosen = router.table.index_select(0, ids).long().sort().values
    dropped = pad(chosen.diff() == 0, (1, 0)) | padding.mask[:, None]
    return chosen.masked_fill(dropped, NO_EXPERT).int(), _weigh(_gate_scores(x, router.gate), chosen, router.scale)


def _activate(up: Tensor, limit: float) -> Tensor:
    gate, value = up.float().chunk(2, -1)
    return silu(gate.clamp(max=limit)) * value.clamp(-limit, limit)


def swiglu(up: Tensor, limit: float) -> Tensor:
    """[rows, 2 * inner] -> [rows, inner]."""
    return _activate(up, limit).to(up.dtype)


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    up: Fp4Experts,
    down: Fp4Experts,
    limit: float,
    first: int,
    total: int,
    places: Tensor | None = None,
    arrivals: Arrivals | None = None,
) -> Tensor:
    """Each chosen expert's weighted output, [rows, top_k, width]. The weight enters before `down`'s rounding.

    `up` and `down` hold the experts from `first` on. Kernels leave any other choice's output unwritten, so here it is
    NaN. There are `total` experts to choose from, which tells a kernel how much work to expect.

    With `places`, int32 [experts], those are the experts from `first` on, and it says where in `up` and `down` each
    chosen one is. The kernel before this op may still be writing it, and the weights. The op puts `arrivals` in their
    places itself.
    """
    if arrivals:
        arrivals.copy_into(up, down, copy_experts)
    outputs = x.new_full((chosen.numel(), x.shape[1]), torch.nan)
    inputs = q8(up.input_block).round(x).float()
    ids, routes = chosen.flatten().sort(stable=True)  # a search for each expert would wait for the GPU each time
    found, counts = (each.tolist() for each in ids.unique_consecutive(return_counts=True))
    by_route = routes, routes // chosen.shape[1], weights.reshape(-1, 1)[routes]
    held = dict(enumerate(range(len(up.codes)) if places is None else places.tolist(), first))
    for choice, own, rows, shares in zip(found, *(each.split(counts) for each in by_route), strict=True):
        if (expert := held.get(choice)) is None:
            continue
        inner = _activate((inputs.index_select(0, rows) @ up.values(expert).T).to(x.dtype), limit)
        inner = q8(down.input_block).round((shares * inner).to(x.dtype))
        outputs.index_copy_(0, own, (inner.float() @ down.values(expert).T).to(x.dtype))
    return outputs.view(*chosen.shape, x.shape[1])


def among(chosen: Tensor, own: range) -> Tensor:
    return (chosen >= own.start) & (chosen < own.stop)


def sum_experts(routed: Tensor, chosen: Tensor, own: range, shared: Tensor) -> Tensor:
    """`shared` [rows, width] plus the outputs in `routed` [rows, top_k, width] of the `own` experts, rounded once."""
    return (routed.float().where(among(chosen, own)[..., None], 0).sum(1) + shared.float()).to(shared.dtype)

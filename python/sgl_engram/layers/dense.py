"""Layers of unquantised weights, under the names that transformers gives them."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from sgl_engram.configs.ranks import WHOLE
from sgl_engram.layers.weights import Shares, Weights


class ColumnParallelLinear:
    """Stacked linear layers of one input, whose outputs the attention ranks divide."""

    def __init__(self, outputs: Mapping[str, int], inputs: int, rows: Shares, bias: bool, weights: Weights) -> None:
        self._ops, self._weight = weights.ops, weights.stack(outputs, inputs, rows)
        self._bias = weights.biases(outputs, rows) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        output = self._ops.dense(x, self._weight)
        return output if self._bias is None else output.add_(self._bias)


class RowParallelLinear:
    """A linear layer whose inputs the attention ranks divide, followed by an all-reduce."""

    def __init__(self, name: str, outputs: int, inputs: int, bias: bool, weights: Weights) -> None:
        self._ops, self._group = weights.ops, weights.parallel.attention
        self._weight = weights.matrix([name], outputs, inputs, columns=weights.parallel.layout.attention)
        self._bias = weights.biases({name: outputs}) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        output = self._group.all_reduce(self._ops.dense(x, self._weight))
        return output if self._bias is None else output.add_(self._bias)


class GatedMlp:
    def __init__(self, hidden: int, inner: int, bias: bool, weights: Weights) -> None:
        self._ops, own = weights.ops, weights.parallel.layout.attention
        self._up = ColumnParallelLinear({"gate_proj": inner, "up_proj": inner}, hidden, own, bias, weights)
        self._down = RowParallelLinear("down_proj", hidden, inner, bias, weights)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._ops.swiglu(self._up(x), math.inf))


class Vocabulary:
    """The embedding, whole on every rank, and the head, which the attention ranks divide if they evenly can."""

    def __init__(self, size: int, hidden: int, tied: bool, weights: Weights) -> None:
        self._ops, self._group, share = weights.ops, weights.parallel.attention, weights.parallel.layout.attention
        self._embedding = weights.plain("model.embed_tokens.weight", "embedding", size, hidden)
        share = WHOLE if size % share.count else share
        own = share.of(size)
        self._head = self._embedding[own.start : own.stop] if tied else weights.matrix(["lm_head"], size, hidden, share)

    def embed(self, ids: Tensor) -> Tensor:
        return self._embedding.index_select(0, ids)

    def logits(self, hidden: Tensor) -> Tensor:
        own = self._ops.dense(hidden, self._head, out_dtype=torch.float32)
        return (
            own if len(self._head) == len(self._embedding) else self._group.all_gather(own).transpose(0, 1).flatten(1)
        )

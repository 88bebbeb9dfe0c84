"""One layer's Engram: its table, and the gate through which the table's rows enter the residual streams."""

from torch import Tensor

from sgl_engram.layers.engram.tables.placement import load_table
from sgl_engram.layers.weights import Weights


class Engram:
    """The engine looks up `table` ahead of the layer."""

    def __init__(
        self, weights: Weights, *, table_rows: int, columns: int, dim: int, copies: int, hidden: int, eps: float
    ) -> None:
        self._ops, self._eps = weights.ops, eps
        self.table = load_table(weights, "embed", table_rows, dim)
        self._wkv = weights.fp8({"wkv": (copies + 1) * hidden}, columns * dim)
        self._q_weight = weights.plain("q_weight", "gain", copies, hidden)
        self._k_weight = weights.plain("k_weight", "gain", copies, hidden)

    def __call__(self, streams: Tensor, values: Tensor, in_image: Tensor) -> Tensor:
        """Gate the table's `values` [rows, columns * dim] into streams [rows, copies, hidden]."""
        projected = self._ops.linear(values, self._wkv)
        return self._ops.engram_gate(streams, projected, self._q_weight, self._k_weight, in_image, self._eps)

"""A table in device memory, divided by rows over all ranks."""

from collections.abc import Callable

from torch import Tensor

from sgl_engram.layers.step import Step
from sgl_engram.layers.weights import Weights


class DeviceTable:
    def __init__(self, weights: Weights, name: str, rows: int, width: int) -> None:
        self._ops, self._parallel, self._dtype = weights.ops, weights.parallel, weights.dtype
        self._own = weights.parallel.layout.world.of(rows)
        self._codes, self._scales = weights.table(name, rows, width, self._own)

    def fetch(self, table_rows: Tensor, step: Step) -> Callable[[], Tensor]:
        """Start reading table_rows [rows, columns]. The function returned gives the values, [rows, columns * width]."""
        parallel = self._parallel
        if parallel.layout.tp_size == 1:
            values = self._ops.engram_gather(self._codes, self._scales, table_rows, self._dtype)
            return lambda: values
        local = parallel.pool_rows(table_rows, step.common_rows) - self._own.start
        held = (local >= 0) & (local < len(self._own))
        values = self._ops.engram_gather(self._codes, self._scales, local.where(held, 0), self._dtype)
        values = values.unflatten(1, (held.shape[1], -1)).where(held[..., None], 0).flatten(1)
        return lambda: parallel.sum_own_rows(values, len(table_rows))

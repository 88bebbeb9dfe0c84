"""Running a model's stages over a batch."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from sgl_engram.batch.forward_batch import ForwardBatch, StageRows
from sgl_engram.batch.schedule_batch import ForwardMode
from sgl_engram.layers.step import Step
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.models.base import Carry, Features, Model, Tokens
from sgl_kernel_ext.streams import Streams

_ALIGNMENT = 16  # bytes, that kernels may assume of their inputs

RunStage = Callable[[int, Carry, StageRows], Carry]


def map_carry(carry: Carry, change: Callable[[str, Tensor], Tensor]) -> Carry:
    fields = carry._asdict().items()
    return type(carry)(*(change(name, value) if isinstance(value, Tensor) else value for name, value in fields))


def run_directly(model: Model, pools: StatePools, mode: ForwardMode, streams: Streams, above: int = 0) -> RunStage:
    """For a caller that runs in this way every stage with more rows than `above`."""

    def run(stage: int, carry: Carry, rows: StageRows) -> Carry:
        unbroken = sum(common > above for common in rows.later)
        step = Step(mode, rows.rows, rows.common, pools, streams, lambda work: work(rows.longest), unbroken)
        return model.stages[stage](carry, step)

    return run


def run_stages(batch: ForwardBatch, embedded: Tensor, run: RunStage) -> Features | None:
    """The features of the last stage's rows, or None if no row gets that far."""
    carry: Carry = Tokens(batch.input_ids, batch.in_image, embedded)
    entry, *later = batch.stages
    for stage, rows in enumerate([replace(entry, later=tuple(rows.common for rows in later)), *later]):
        if rows.kept is not None:
            carry = _select(carry, rows.kept)
        carry = run(stage, carry, rows)
    return carry if isinstance(carry, Features) else None


def _select(carry: Carry, kept: Tensor | slice) -> Carry:
    def select(_name: str, tensor: Tensor) -> Tensor:
        rows = tensor[kept] if isinstance(kept, slice) else tensor.index_select(0, kept)
        return rows.clone() if rows.data_ptr() % _ALIGNMENT else rows

    return map_carry(carry, select)

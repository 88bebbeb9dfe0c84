"""CUDA graphs for steps of decode rows and verify blocks alone: one for the whole forward, for each bucket of rows."""

import functools
from collections.abc import Sequence

import torch

from sgl_engram.batch.forward_batch import DecodeInputs, ForwardBatch, padding_rows
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.model_executor.stages import run_stages
from sgl_engram.model_executor.tail_event import TailEvent
from sgl_engram.models.base import Features, Model
from sgl_kernel_ext.graphs import Buckets, bucket_for
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.streams import Streams


class DecodeGraphs:
    def __init__(
        self,
        model: Model,
        pools: StatePools,
        buckets: Sequence[int],
        pool: tuple[int, int],
        streams: Streams,
        tail: TailEvent,
    ) -> None:
        self._model, self._pools, self._tail, self.buckets = model, pools, tail, buckets
        rows = padding_rows(pools.padding_slot, buckets[-1], pools.device)
        self._padding = DecodeInputs(rows, torch.zeros_like(rows.slots))
        self._inputs = {
            size: DecodeInputs(Rows(rows.table[:, :size].clone()), self._padding.ids[:size].clone()) for size in buckets
        }
        # A graph outlives the batch that it was captured on, so it gets the longest context there can be.
        forward = functools.partial(self._forward, longest=pools.sizes.longest_sequence, streams=streams)
        self._graphs = Buckets(forward, buckets, pool)

    def run(self, inputs: DecodeInputs, common_rows: int) -> Features | None:
        """The first rows of the result are those of `inputs`. It is only good until the next forward."""
        size = bucket_for(common_rows, self.buckets)
        fixed, padding = self._inputs[size], slice(len(inputs.rows), size)
        torch.cat([inputs.rows.table, self._padding.rows.table[:, padding]], 1, out=fixed.rows.table)
        torch.cat([inputs.ids, self._padding.ids[padding]], out=fixed.ids)
        return self._graphs(size)

    def _forward(self, size: int, longest: int, streams: Streams) -> Features | None:
        model, batch = self._model, ForwardBatch.decode(self._inputs[size], len(self._model.stages), longest)
        return run_stages(model, self._pools, batch, model.embed(batch.input_ids), streams, self._tail, decoding=True)

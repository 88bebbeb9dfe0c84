"""Running the model over a step's rows: eagerly or from graphs, and in step with other data-parallel groups."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sgl_engram.batch.forward_batch import ForwardBatch, StageRows
from sgl_engram.batch.schedule_batch import ForwardMode
from sgl_engram.distributed.groups import Parallel
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.model_executor.cursors import Cursors
from sgl_engram.model_executor.prefill_graphs import PrefillGraphs
from sgl_engram.model_executor.stages import run_directly, run_stages
from sgl_engram.models.base import Carry, Features, Model
from sgl_kernel_ext.graphs import Buckets
from sgl_kernel_ext.streams import SideStreams, Streams
from sgl_kernel_ext.transfer import upload


def decode_buckets(largest: int) -> list[int]:
    sizes = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, *range(64, largest, 32)]
    return [size for size in sizes if size < largest] + [largest]


class Forwarder:
    """Features may come from a graph's memory, and are only good until the next forward."""

    def __init__(self, model: Model, pools: StatePools, parallel: Parallel) -> None:
        self._model, self._pools, self._parallel = model, pools, parallel
        self.cursors = Cursors(pools.sizes.slots, pools.device)
        self.graph_pool: tuple[int, int] | None = None
        self.graph_streams = Streams()
        self._slots = torch.full((pools.sizes.slots,), pools.padding_slot, dtype=torch.int32, device=pools.device)
        self._run_stage = run_directly(model, pools, ForwardMode.EXTEND, Streams())
        self._run_decode_stage = run_directly(model, pools, ForwardMode.DECODE, Streams())
        self._decode_graphs: Buckets[Features] | None = None

    def capture(self, decode_sizes: Sequence[int], prefill_sizes: Sequence[int]) -> None:
        self.graph_pool = pool = torch.cuda.graph_pool_handle()
        self.graph_streams = SideStreams()
        if prefill_sizes:
            self._run_stage = PrefillGraphs(self._model, self._pools, prefill_sizes, pool).run_stage
            self._run_decode_stage = self._run_stage
        # A graph outlives the batch that it was captured on, so it gets the longest context there can be.
        decode = functools.partial(
            self._decode_whole, longest=self._pools.sizes.longest_sequence, streams=self.graph_streams
        )
        self._decode_graphs = Buckets(decode, decode_sizes, pool)

    def extend(self, batch: ForwardBatch, embedded: Tensor, on_paged: Callable[[], None]) -> Features | None:
        """`on_paged` is called once all writes to the paged pools are queued, if the rows get that far."""

        def run(stage: int, carry: Carry, rows: StageRows) -> Carry:
            carry = self._run_stage(stage, carry, rows)
            if stage == self._pools.spec.cone.last_source:
                on_paged()
            return carry

        _, common = self._agree(True, [len(stage.rows) for stage in batch.stages])
        return run_stages(batch.in_step_with(common, self._pools.padding_slot), embedded, run)

    def decode(self, slots: list[int], longest: int) -> Features | None:
        """The first rows are those of `slots`. With none, this only keeps other groups company."""
        beside_extend, common = self._agree(False, [len(slots)] * len(self._model.stages))
        if not common[0]:
            return None
        padding = [self._pools.padding_slot] * (len(self._slots) - len(slots))
        self._slots.copy_(upload(slots + padding, torch.int32, self._slots.device))
        if self._decode_graphs and not beside_extend and common[0] <= self._decode_graphs.sizes[-1]:
            return self._decode_graphs(common[0])
        # Stage by stage, as an extend runs, so that every group's collectives have the same sizes.
        batch = self._decode_batch(max(len(slots), 1), longest).in_step_with(common, self._pools.padding_slot)
        return run_stages(batch, self._model.embed(batch.input_ids), self._run_decode_stage)

    def run_whole(self, batch: ForwardBatch, streams: Streams) -> Features:
        """A batch of generated tokens, with no graph of its own and no break, so that the caller can capture it."""
        run = run_directly(self._model, self._pools, batch.mode, streams)
        features = run_stages(batch, self._model.embed(batch.input_ids), run)
        assert features is not None
        return features

    def _decode_whole(self, size: int, longest: int, streams: Streams) -> Features:
        return self.run_whole(self._decode_batch(size, longest), streams)

    def _decode_batch(self, size: int, longest: int) -> ForwardBatch:
        slots = self._slots[:size]
        return ForwardBatch.decode(slots, *self.cursors.read(slots), len(self._model.stages), longest)

    def _agree(self, extends: bool, rows: list[int]) -> tuple[bool, list[int]]:
        """Whether any data-parallel group extends in this step, and the most rows that any has in each stage."""
        if self._parallel.layout.dp_size == 1:
            return extends, rows
        own = [extends, *rows, *[0] * (len(self._model.stages) - len(rows))]
        any_extends, *common = map(max, zip(*self._parallel.host.all_gather_integers(own), strict=True))
        return bool(any_extends), common

"""Time one layer as one rank of the published model runs it, with 384 experts and without the collectives.

python benchmark/rank_layer.py [--profile] [--output FILE]
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
from torch import Tensor

from benchmark import profiling, steps
from benchmark.record import parser, record
from benchmark.slice_config import slice_settings
from benchmark.timing import graph_us
from sgl_engram.batch.forward_batch import DecodeInputs, ForwardBatch
from sgl_engram.distributed.groups import Group, Parallel
from sgl_engram.distributed.row_division import RowDivision
from sgl_engram.layers.step import Step, bounded_by
from sgl_engram.model_executor import startup
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.models.base import Carry, Tokens, map_carry
from sgl_kernel_ext.rows import Rows
from sgl_kernel_ext.streams import SideStreams, Streams

# Layer 0 makes the global KV and the picks. The timed layers only use them, as 32 of the 40 do.
LAYERS = {
    "num_hidden_layers": 5,
    "compress_ratios": [2] * 5,
    "kv_source_layer_ids": [0],
    "index_source_layer_ids": [0],
    "candidate_source_layer_id": -1,
    "engram_layer_ids": [],
    "n_routed_experts": 384,
}
TIMED_STAGES = range(2, 5)
CONTEXT, CHUNK = 4096, 8192


@dataclass(frozen=True)
class FreeCollectives(Group):
    """They take no time. What is gathered is copies of the first tensor of that shape, so its values are plausible."""

    ranks: int = 1
    gathered: dict[object, Tensor] = field(default_factory=dict, compare=False)

    @property
    def size(self) -> int:
        return self.ranks

    def all_gather(self, tensor: Tensor) -> Tensor:
        if (key := (tensor.shape, tensor.dtype)) not in self.gathered:
            self.gathered[key] = torch.stack([tensor] * self.ranks)
        return self.gathered[key]

    def reduce_scatter(self, parts: Tensor) -> Tensor:
        return parts[0]


def batches(runner: ModelRunner, vocab_size: int) -> Iterator[tuple[ForwardBatch, Streams]]:
    for size in (1, 64):
        spans = next(steps.decodes(runner, vocab_size, size, CONTEXT)).spans
        slots = torch.tensor([span.run.allocation.slot for span in spans], dtype=torch.int32, device="cuda")
        positions, ids = runner.cursors.read(slots)
        inputs = DecodeInputs(Rows.build(positions=positions, slots=slots), ids)
        yield ForwardBatch.decode(inputs, len(runner.model.stages), CONTEXT + 1), SideStreams(deferred=True)
    for size in (CHUNK // 8, CHUNK // 2, CHUNK):
        prefill = next(steps.prefills(runner, vocab_size, size, "off"))
        yield ForwardBatch.mixed(prefill, None, vocab_size, runner.pools.device), Streams()


def layer_us(runner: ModelRunner, batch: ForwardBatch, streams: Streams, profile: bool) -> float:
    rows, decoding = batch.stages[0], isinstance(streams, SideStreams)
    step = Step(rows.rows, rows.common, decoding, runner.pools, streams, bounded_by(rows.longest))

    def through(stages: range, carry: Carry, step: Step) -> Carry:
        return functools.reduce(lambda carried, stage: runner.model.stages[stage](carried, step), stages, carry)

    tokens = Tokens(batch.input_ids, batch.in_image, runner.model.embed(batch.input_ids))
    carry = through(range(TIMED_STAGES.start), tokens, step)
    division, divided = RowDivision.of(runner.dividing, rows.common, rows.common), runner.model.divided_fields
    carry = map_carry(carry, lambda name, tensor: division.own(tensor) if name in divided else tensor)
    timed = functools.partial(through, TIMED_STAGES, carry, replace(step, division=division))
    microseconds = graph_us(lambda _: timed(), calls=2) / len(TIMED_STAGES)
    if profile:
        print(f"{len(TIMED_STAGES)} layers of {rows.common} rows:", profiling.summary(profiling.trace(timed)), sep="\n")
    return microseconds


def measure(tp_size: int, ep_size: int, profile: bool) -> dict[str, float]:
    sizes = {"max_running_requests": 64, "max_total_tokens": 64 * (CONTEXT + 512), "context_length": 2 * CHUNK}
    args, config = slice_settings(LAYERS, "v41", tp_size=tp_size, ep_size=ep_size, disable_cuda_graph=True, **sizes)
    group = FreeCollectives(ranks=tp_size)
    with mock.patch.object(startup, "init_distributed", return_value=(Parallel(args.layout(0), group, group), 1)):
        runner, _ = startup.start_runner(args, config)
    steps.fill_caches(runner.pools)
    return {
        f"layer_tp{tp_size}_ep{ep_size}_{len(batch.input_ids)}_rows_us": layer_us(runner, batch, streams, profile)
        for batch, streams in batches(runner, config.vocab_size)
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--profile", action="store_true", help="also show where the time goes")
    options = arguments.parse_args()
    for tp_size, ep_size in [(4, 1), (4, 4), (8, 1), (8, 8)]:
        record(options.output, measure(tp_size, ep_size, options.profile))


if __name__ == "__main__":
    main()

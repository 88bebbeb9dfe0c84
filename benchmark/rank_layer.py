"""Time one layer as one rank of the published model runs it, with 384 experts and without the collectives.

python benchmark/rank_layer.py [--output FILE]
"""

import functools
from collections.abc import Iterator
from unittest import mock

import torch

from benchmark import steps
from benchmark.record import parser, record
from benchmark.slice_config import slice_settings
from benchmark.timing import graph_us
from sgl_engram.batch.forward_batch import DecodeInputs, ForwardBatch
from sgl_engram.distributed.groups import Parallel
from sgl_engram.layers.step import Step, bounded_by
from sgl_engram.model_executor import startup
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.models.base import Carry, Tokens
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


def batches(runner: ModelRunner, vocab_size: int) -> Iterator[tuple[ForwardBatch, Streams]]:
    for size in (1, 64):
        spans = next(steps.decodes(runner, vocab_size, size, CONTEXT)).spans
        slots = torch.tensor([span.run.allocation.slot for span in spans], dtype=torch.int32, device="cuda")
        positions, ids = runner.cursors.read(slots)
        inputs = DecodeInputs(Rows.build(positions=positions, slots=slots), ids)
        yield ForwardBatch.decode(inputs, len(runner.model.stages), CONTEXT + 1), SideStreams()
    prefill = next(steps.prefills(runner, vocab_size, CHUNK, "off"))
    yield ForwardBatch.mixed(prefill, None, vocab_size, runner.pools.device), Streams()


def layer_us(runner: ModelRunner, batch: ForwardBatch, streams: Streams) -> float:
    rows, decoding = batch.stages[0], isinstance(streams, SideStreams)
    step = Step(rows.rows, rows.common, decoding, runner.pools, streams, bounded_by(rows.longest))

    def through(stages: range, carry: Carry) -> Carry:
        return functools.reduce(lambda carried, stage: runner.model.stages[stage](carried, step), stages, carry)

    tokens = Tokens(batch.input_ids, batch.in_image, runner.model.embed(batch.input_ids))
    carry = through(range(TIMED_STAGES.start), tokens)
    return graph_us(lambda _: through(TIMED_STAGES, carry), calls=2) / len(TIMED_STAGES)


def measure(tp_size: int, ep_size: int) -> dict[str, float]:
    sizes = {"max_running_requests": 64, "max_total_tokens": 64 * (CONTEXT + 512), "context_length": 2 * CHUNK}
    args, config = slice_settings(LAYERS, tp_size=tp_size, ep_size=ep_size, disable_cuda_graph=True, **sizes)
    with mock.patch.object(startup, "init_distributed", return_value=(Parallel(args.layout(0)), 1)):
        runner, _ = startup.start_runner(args, config)
    steps.fill_caches(runner.pools)
    return {
        f"layer_tp{tp_size}_ep{ep_size}_{len(batch.input_ids)}_rows_us": layer_us(runner, batch, streams)
        for batch, streams in batches(runner, config.vocab_size)
    }


def main() -> None:
    options = parser(__doc__).parse_args()
    for tp_size, ep_size in [(4, 1), (4, 4), (8, 1), (8, 8)]:
        record(options.output, measure(tp_size, ep_size))


if __name__ == "__main__":
    main()

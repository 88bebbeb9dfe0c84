"""Time the real model runner, sampling included, on flash-slice.

python benchmark/flash_slice.py [--family v4] [--kernels portable] [--sweep] [--profile] [--output FILE]
"""

import functools
import json
import logging
import statistics
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from benchmark import floors, profiling, steps
from benchmark.record import parser, record
from benchmark.slice_config import SERVED, WRITERS, slice_settings
from sgl_engram.batch.schedule_batch import ScheduleBatch
from sgl_engram.configs.deepseek import DeepseekConfig
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.model_executor.stage_graphs import stage_buckets
from sgl_engram.model_executor.startup import start_runner
from sgl_kernel_ext.graphs import decode_buckets
from sgl_kernel_ext.ops import Ops

DECODES = {
    "decode_1_4k_ms": (1, 4096),
    "decode_8_4k_ms": (8, 4096),
    "decode_64_4k_ms": (64, 4096),
    "decode_256_4k_ms": (256, 4096),
    "decode_512_4k_ms": (512, 4096),
    "decode_64_64k_ms": (64, 65536),
}
PREFILLS: dict[str, steps.Replay] = {
    "prefill_8k_all_ms": "off",
    "prefill_8k_exact_ms": "exact",
    "prefill_8k_bounded_ms": "bounded",
}
V4_MAX_BATCH = 64  # its entries for more or longer contexts would not fit. It has no decoder replay either
MID_SIZES = (512, 520, 1024, 2048)
LONGEST_SWEPT = 8192
DECODE_STEPS, PREFILL_STEPS = 40, 7  # long enough for the median to see the sustained clock, not the burst


class RoutingWatch:
    """Sees the router's choices in steps that run without graphs."""

    def __init__(self, config: ModelConfig) -> None:
        assert isinstance(config.family, DeepseekConfig)
        self._family = config.family
        self._chosen: deque[Tensor] = deque(maxlen=0)

    def wrap(self, ops: Ops) -> Ops:
        def route(*args: Any) -> tuple[Tensor, Tensor]:
            chosen, weights = ops.route(*args)
            self._chosen.append(chosen)
            return chosen, weights

        return Ops(vars(ops) | {"route": route})

    def check(self, runner: ModelRunner, batch: ScheduleBatch) -> float:
        """The mean number of distinct experts in a layer. Uneven routing would flatter the times, so it is refused."""
        self._chosen = deque()
        steps.launch(runner, batch)
        touched = statistics.mean(len(chosen.unique()) for chosen in self._chosen)
        self._chosen = deque(maxlen=0)
        experts, rows = self._family.n_routed_experts, sum(span.end - span.start for span in batch.spans)
        uniform = experts * (1 - (1 - self._family.num_experts_per_tok / experts) ** rows)
        print(f"{rows} rows touch {touched:.1f} experts a layer; uniform routing would touch {uniform:.1f}")
        if abs(touched / uniform - 1) > 0.1:
            raise SystemExit("Routing is not within 10% of uniform.")
        return touched


def workloads(
    runner: ModelRunner, config: ModelConfig, family: str
) -> Iterator[tuple[str, Iterator[ScheduleBatch], int]]:
    for key, (size, context) in DECODES.items():
        if family != "v4" or size * context <= V4_MAX_BATCH * 4096:
            yield key, steps.decodes(runner, config.vocab_size, size, context), DECODE_STEPS
    for key, replay in PREFILLS.items():
        if family != "v4" or replay == "off":
            yield key, steps.prefills(runner, config.vocab_size, 8192, replay), PREFILL_STEPS


def floors_ms(config: ModelConfig) -> dict[str, float]:
    assert isinstance(config.family, DeepseekConfig)
    shapes = {key: (size, 1, context) for key, (size, context) in DECODES.items()}
    shapes |= {f"prefill_{rows}_all_ms": (1, rows, rows) for rows in MID_SIZES} | {"prefill_8k_all_ms": (1, 8192, 8192)}
    return {key: round(floors.step_ms(config.family, *shape), 2) for key, shape in shapes.items()}


def sweep(runner: ModelRunner, vocab_size: int) -> dict[str, float]:
    """Prefills of every row, at the sizes where a graph's bucket or a GEMM's tile ends, and with eight rows more."""
    edges = sorted({*stage_buckets(LONGEST_SWEPT), *range(2048, LONGEST_SWEPT, 1024)} - {16})
    times = {
        rows: steps.median_ms(runner, steps.prefills(runner, vocab_size, rows, "off"), 3)
        for edge in edges
        for rows in (edge, edge + 8)
    }
    print(*(f"{edge} rows: {times[edge]:.1f} ms, then {times[edge + 8]:.1f}" for edge in edges), sep="\n")
    worst = max(edges, key=lambda edge: times[edge + 8] / times[edge])
    figures = {f"prefill_{rows}_all_ms": times[rows] for rows in MID_SIZES}
    return figures | {"eight_more_rows_worst_ratio": times[worst + 8] / times[worst], "eight_more_rows_worst_at": worst}


def sweep_decodes(runner: ModelRunner, vocab_size: int, largest: int) -> dict[str, float]:
    """One row more than a graph's bucket takes the next one's time, so the worst cliff is the largest ratio of two."""
    sizes = [size for size in decode_buckets(largest) if size >= 16]
    times = [steps.median_ms(runner, steps.decodes(runner, vocab_size, size, 4096), 5) for size in sizes]
    print(*(f"decode of {size}: {time:.1f} ms" for size, time in zip(sizes, times, strict=True)), sep="\n")
    ratio, size = max((later / time, size) for size, time, later in zip(sizes, times, times[1:], strict=False))
    return {"one_more_stream_worst_ratio": ratio, "one_more_stream_worst_at": size}


def start(family: str = "v41", kernels: str = "auto") -> tuple[ModelRunner, ModelConfig, dict[str, float]]:
    """A runner with its graphs and full caches, and the experts that each workload touches."""
    # Graphs are captured once the routing has been seen.
    slots, tokens = (V4_MAX_BATCH, V4_MAX_BATCH * (4096 + 512)) if family == "v4" else (512, 64 * (65536 + 512))
    args, config = slice_settings(
        None, family, kernels=kernels, max_running_requests=slots, max_total_tokens=tokens, disable_cuda_graph=True
    )
    watch = RoutingWatch(config)
    runner, plan = start_runner(args, config, watch.wrap)
    steps.fill_caches(runner.pools)
    touched = {key: watch.check(runner, next(batches)) for key, batches, _ in workloads(runner, config, family)}
    runner.capture_graphs(decode_buckets(plan.sizes.slots), stage_buckets(plan.chunk))
    return runner, config, touched


def main() -> None:
    command = parser(__doc__)
    command.add_argument("--family", choices=WRITERS, default="v41", help="v4 is V4-Flash with 64 experts")
    command.add_argument("--kernels", choices=("auto", "portable"), default="auto")
    command.add_argument("--profile", action="store_true", help="also show where one step of each kind spends its time")
    command.add_argument("--sweep", action="store_true", help="also look for cliffs between those sizes")
    options = command.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    runner, config, touched = start(options.family, options.kernels)
    prefix = "v4_" * (options.family == "v4") + "portable_" * (options.kernels == "portable")

    def keep(figures: dict[str, Any]) -> None:
        record(options.output, {prefix + key: value for key, value in figures.items()})

    setting = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "tables": json.loads(SERVED["engram_config"]),
    }
    record(options.output, setting)
    for key, batches, count in workloads(runner, config, options.family):
        keep({key: steps.median_ms(runner, batches, count)})
    keep({"experts_touched": touched, "floors": floors_ms(config)})
    if options.sweep:
        keep(sweep(runner, config.vocab_size) | sweep_decodes(runner, config.vocab_size, runner.pools.sizes.slots))
    if options.profile:  # last, since the profiler slows later launches
        for key, batches, _ in workloads(runner, config, options.family):
            launches = profiling.trace(functools.partial(steps.launch, runner, next(batches)))
            print(key, profiling.summary(launches), profiling.timeline(launches), sep="\n")


if __name__ == "__main__":
    main()

"""What speculation costs on flash-slice, whose random drafts are never right.

python benchmark/speculation.py [--profile] [--output FILE]
"""

import functools
import gc
import time
from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmark import profiling, steps
from benchmark.load_client import random_prompts
from benchmark.record import parser, record
from benchmark.slice_config import slice_settings
from sgl_engram.batch.schedule_batch import ScheduleBatch
from sgl_engram.model_executor.startup import start_runner
from sgl_engram.protocol.messages import Generate, SamplingParams
from sgl_engram.protocol.token_ids import TokenIds
from sgl_engram.scheduler.assembly import Assembly
from sgl_engram.scheduler.event_loop import EventLoop

TOKENS = 256


def tokens_per_second(loop: EventLoop, size: int) -> float:
    """Greedy decoding through the real scheduler, from the first tokens on."""
    for number, prompt in enumerate(random_prompts(size, 16, 100_000)):
        loop.scheduler.handle(Generate(number, TokenIds.of(prompt), SamplingParams(1 + TOKENS, temperature=0)))
    loop.step()
    torch.cuda.synchronize()
    start = time.perf_counter()
    loop.drain()
    return size * TOKENS / (time.perf_counter() - start)


def whole_blocks(decodes: Iterator[ScheduleBatch], block: int) -> Iterator[ScheduleBatch]:
    for batch in decodes:
        spans = [replace(span, end=span.end + block) for span in batch.spans]
        yield ScheduleBatch(spans, drafts=block * len(spans))


def measure(speculating: bool, profile: bool) -> dict[str, float]:
    algorithm = "dspark" if speculating else "none"
    args, config = slice_settings(
        speculative_algorithm=algorithm,
        max_running_requests=64,
        max_total_tokens=65536,
        disable_prefill_cuda_graph=True,
    )
    runner, plan = start_runner(args, config)
    assembly = Assembly(args, config, plan, runner)
    steps.fill_caches(runner.pools)
    speculator, figures = runner.speculator, {}
    for size in (1, 64):
        loop = assembly.event_loop(lambda _: None)
        kind = "failing_drafts" if speculating else "plain"
        figures[f"{kind}_{size}_tokens_per_s"] = tokens_per_second(loop, size)
        if speculating:
            load = loop.scheduler.load()
            print(f"batch {size}: {load.num_verifies} verifies gave {load.num_verified_tokens} tokens")
    if speculator is None:
        batches = steps.decodes(runner, config.vocab_size, 6, 4096)
        return figures | {"decode_6_4k_ms": steps.median_ms(runner, batches, 30)}
    batches = whole_blocks(steps.decodes(runner, config.vocab_size, 1, 4096), speculator.block)
    figures["dspark_step_1_4k_ms"] = steps.median_ms(runner, batches, 30)
    if profile:  # last, since the profiler slows later launches
        print(profiling.summary(profiling.trace(functools.partial(steps.launch, runner, next(batches)))))
    return figures


def main() -> None:
    command = parser(__doc__)
    command.add_argument("--profile", action="store_true", help="also show where a verify step spends its time")
    options = command.parse_args()
    for speculating in (False, True):
        record(options.output, measure(speculating, options.profile))
        gc.collect()


if __name__ == "__main__":
    main()

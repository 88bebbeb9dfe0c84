"""Steps of a chosen size for a real runner, without running the tokens before them."""

import itertools
import random
import statistics
from collections.abc import Iterator
from typing import Literal

import torch

from sgl_engram.batch.req import Req
from sgl_engram.batch.schedule_batch import ScheduleBatch, Span, StepShape
from sgl_engram.configs.deepseek_v4 import FINE, group_ring
from sgl_engram.mem_cache.kv_cache_manager import KVCacheManager
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.protocol.messages import Generate, SamplingParams
from sgl_engram.protocol.token_ids import TokenIds
from sgl_engram.scheduler.prefill_planner import PrefillPlanner
from sgl_kernel_ext.formats import Q4C, Q4I, Q8, MixedFormat, RecordFormat

Replay = Literal["exact", "bounded", "off"]

_FORMATS: dict[str, RecordFormat] = {"kv": Q4C, "index": Q4I, "windows": Q8, "draft context": Q8}
_V4_FORMATS = dict.fromkeys(_FORMATS, MixedFormat(kept=64)) | {"index": Q4I}
_DISTINCT_RECORDS = 1 << 16
_MAX_STEPS = 256


def fill_caches(pools: StatePools) -> None:
    """Random valid records everywhere."""
    formats = _V4_FORMATS if group_ring(FINE) in pools.rings else _FORMATS
    for name, cache in (pools.rings | {name: paged.pool for name, paged in pools.paged.items()}).items():
        if (form := formats.get(name.partition(".")[0])) is None:
            cache.normal_()
            continue
        width = form.unpack(cache.new_zeros(1, cache.shape[-1])).shape[-1]
        records = form.pack(torch.randn(_DISTINCT_RECORDS, width, dtype=torch.bfloat16, device=cache.device))
        for part in cache.flatten(0, -2).split(1 << 20):
            part.copy_(records[torch.randint(_DISTINCT_RECORDS, (len(part),), device=cache.device)])


def _spans(runner: ModelRunner, vocab_size: int, count: int, length: int, replay: Replay) -> Iterator[Span]:
    """The whole prompts of fresh requests that sample at temperature 1."""
    memory = KVCacheManager(runner.pools, None, caching=True)
    planner = PrefillPlanner(runner.pools.spec.cone, replay, memory, send=lambda _: None)
    for index in range(count):
        ids = torch.randint(vocab_size, (length,)).tolist()
        req = Req(Generate(index, TokenIds.of(ids), SamplingParams(_MAX_STEPS, seed=random.getrandbits(63))), index)
        allocation = memory.allocate(req.cache_key, spare_pages=0)
        assert allocation is not None
        while len(allocation.pages) < memory.pages_for(req.max_len):
            memory.add_page(allocation)
        yield Span(req, planner.start(req, allocation), 0, length)


def prefills(runner: ModelRunner, vocab_size: int, length: int, replay: Replay) -> Iterator[ScheduleBatch]:
    while True:
        yield ScheduleBatch(prefills=list(_spans(runner, vocab_size, 1, length, replay)))


def decodes(runner: ModelRunner, vocab_size: int, size: int, context: int) -> Iterator[ScheduleBatch]:
    spans, device = list(_spans(runner, vocab_size, size, context, "off")), runner.pools.device
    slots = torch.tensor([span.run.allocation.slot for span in spans], device=device)
    tokens = torch.randint(vocab_size, (size,), dtype=torch.int32, device=device)
    runner.sampler.load_params(spans)
    runner.cursors.advance(slots, torch.full_like(tokens, context), tokens)
    for end in range(context + 1, context + _MAX_STEPS):
        yield ScheduleBatch([Span(span.req, span.run, end - 1, end) for span in spans])


def launch(runner: ModelRunner, batch: ScheduleBatch) -> None:
    runner.sample(runner.forward(batch, StepShape.of(batch, len(runner.model.stages))))


def median_ms(runner: ModelRunner, batches: Iterator[ScheduleBatch], count: int) -> float:
    """The median time from the end of one step to the end of the next, launched back to back as the scheduler does."""
    ends = []
    for batch in itertools.islice(batches, count + 1):
        launch(runner, batch)
        ends.append(torch.cuda.Event(enable_timing=True))
        ends[-1].record()
    torch.cuda.synchronize()
    return statistics.median(float(first.elapsed_time(second)) for first, second in itertools.pairwise(ends))

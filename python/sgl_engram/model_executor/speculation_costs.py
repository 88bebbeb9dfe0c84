"""Measuring what drafting and verifying cost on this machine."""

import functools
import time
from collections.abc import Callable

import torch

from sgl_engram.batch.forward_batch import DecodeInputs
from sgl_engram.batch.schedule_batch import StepShape
from sgl_engram.model_executor.memory_plan import MemoryPlan
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.speculative.policy import Costs
from sgl_engram.speculative.speculator import Proposal, Speculator
from sgl_kernel_ext.graphs import decode_buckets
from sgl_kernel_ext.transfer import mark


@torch.inference_mode()
def measure_costs(speculator: Speculator, runner: ModelRunner, vocab_size: int, plan: MemoryPlan) -> Costs:
    """Uses free slots. Each row gets another token, since the cost follows how many experts a step reaches.

    With cached experts, rows repeat before they would overflow the cache. So the timed run misses nothing, and the
    misses are added as the plan expects them of real text.
    """
    device, width = runner.pools.device, min(speculator.block + 1, runner.pools.sizes.longest_sequence)
    slots = torch.arange(speculator.max_requests, dtype=torch.int32, device=device)
    distinct = max(int(plan.experts.gpu_experts / plan.speed.experts / width), 1) if plan.experts else len(slots)
    runner.cursors.advance(slots, torch.zeros_like(slots), (slots % distinct * 7919 + 3) % vocab_size)

    def propose(requests: int, rows: int) -> Proposal:
        return speculator.propose(list(range(requests)), [width] * requests, rows - requests, requests)

    def verify(inputs: DecodeInputs) -> None:
        shape = StepShape([len(inputs.rows)] * len(runner.model.stages), prefilling=False, drafting=0)
        features = runner.forward_decodes(inputs, width, shape)
        assert features is not None
        runner.model.logits(features.hidden)

    batches = decode_buckets(speculator.max_requests)
    drafting = [_microseconds(functools.partial(propose, requests, requests)) for requests in batches]
    stepping = [
        _microseconds(functools.partial(verify, propose(min(rows, speculator.max_requests), rows).inputs))
        for rows in speculator.row_buckets
    ]

    runner.pools.take_non_finite()  # or the first requests in these slots would fail for these rows

    # Every rank's scheduler has to make the same choices.
    drafting, stepping = (runner.parallel.host.all_gather_integers(times)[0] for times in (drafting, stepping))
    copies = [round(1e6 * plan.speed.copy_seconds(rows)) for rows in range(speculator.row_buckets[-1] + 1)]
    return Costs(
        dict(zip(batches, drafting, strict=True)), dict(zip(speculator.row_buckets, stepping, strict=True)), copies
    )


def _microseconds(work: Callable[[], object]) -> int:
    times = []
    for _ in range(2):
        mark()()
        start = time.perf_counter()
        work()
        mark()()
        times.append(time.perf_counter() - start)
    return max(1, round(min(times) * 1e6))

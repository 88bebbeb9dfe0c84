"""Measuring what drafting and verifying cost on this machine."""

import functools
import time
from collections.abc import Callable

import torch

from sgl_engram.model_executor.forwarder import decode_buckets
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.speculative.policy import Costs
from sgl_engram.speculative.speculator import Speculator
from sgl_kernel_ext.transfer import mark


@torch.inference_mode()
def measure_costs(speculator: Speculator, runner: ModelRunner, vocab_size: int) -> Costs:
    """Uses free slots. Each row gets another token, since the cost follows how many experts a step reaches."""
    device, width = runner.pools.device, min(speculator.block + 1, runner.pools.sizes.longest_sequence)
    slots = torch.arange(speculator.most_requests, dtype=torch.int32, device=device)
    runner.forwarder.cursors.advance(slots, torch.zeros_like(slots), (slots * 7919 + 3) % vocab_size)

    def ask(requests: int, rows: int) -> None:
        speculator.ask(list(range(requests)), [width] * requests, rows - requests)

    def step(rows: int) -> None:
        runner.model.logits(speculator.verify(rows, width).hidden)

    batches, drafting, stepping = decode_buckets(speculator.most_requests), [], []
    for requests in batches:
        ask(requests, requests)
        drafting.append(_microseconds(functools.partial(speculator.propose, requests)))
    for rows in speculator.row_buckets:
        requests = min(rows, speculator.most_requests)
        ask(requests, rows)
        speculator.propose(requests)
        stepping.append(_microseconds(functools.partial(step, rows)))

    # Every rank's scheduler has to make the same choices.
    drafting, stepping = (runner.parallel.host.all_gather_integers(times)[0] for times in (drafting, stepping))
    return Costs(dict(zip(batches, drafting, strict=True)), dict(zip(speculator.row_buckets, stepping, strict=True)))


def _microseconds(work: Callable[[], None]) -> int:
    times = []
    for _ in range(2):
        mark()()
        start = time.perf_counter()
        work()
        mark()()
        times.append(time.perf_counter() - start)
    return max(1, round(min(times) * 1e6))

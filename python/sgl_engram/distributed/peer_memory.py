"""Giving groups mailboxes in torch's symmetric memory, where those prove right and faster than the collectives."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from sgl_engram.distributed.groups import Group, HostGroup, Parallel
from sgl_kernel_ext.graphs import Buckets, capturing
from sgl_kernel_ext.mailboxes import MAX_RANKS, Mailboxes, mailbox_shape
from sgl_kernel_ext.ops import Ops, Shapes
from sgl_kernel_ext.reference.hyper import HyperWeights

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TRIAL_ROWS = (1, 4, 16, 32, 64)  # mailboxes move several times the bytes, which more rows would not repay
_TRIAL_TIMEOUT = 10.0
_TIMED_CALLS, _TIMINGS = 8, 3


class _Unusable(Exception):
    """All ranks raise it together."""


def with_mailboxes(parallel: Parallel, ops: Ops, shapes: Shapes, device: torch.device, timeout: float) -> Parallel:
    """Every rank must call this, and all come to the same choice."""

    def connect(group: Group) -> Group:
        if group.handle is None:
            return group
        try:
            if group.size > MAX_RANKS or parallel.layout.machine.count % group.size:
                raise _Unusable(f"that takes up to {MAX_RANKS} ranks on one machine")
            mailboxes = _open(group, parallel.host, shapes.hidden, device)
            trials = [_Trial(group, mailboxes, ops, shapes, rows, parallel.layout.rank) for rows in _TRIAL_ROWS]
            _check(trials, mailboxes, parallel.host)
            rows, timings = _race(trials, parallel.host, group.capturable)
            _on_all_ranks(parallel.host, lambda: _check_answered(mailboxes))
            if not rows:
                raise _Unusable(f"it is slower than the collectives ({timings})")
        except _Unusable as cause:
            logger.info("Sums over %d ranks do not use peer memory: %s.", group.size, cause)
            return group
        logger.info("Sums over %d ranks use peer memory for up to %d rows (%s).", group.size, rows, timings)
        mailboxes.set_timeout(timeout)
        return replace(group, mailboxes=mailboxes, mailbox_values=rows * shapes.hidden)

    world = connect(parallel.world)
    attention = world if parallel.attention is parallel.world else connect(parallel.attention)
    return replace(parallel, world=world, attention=attention)


def _on_all_ranks(host: HostGroup, work: Callable[[], T]) -> T:
    """Returns once every rank's GPU has done `work`."""
    cause = ""
    try:
        result = work()
        torch.cuda.synchronize()
    except Exception as error:  # from torch, the driver or a compiler
        cause = str(error).strip().partition("\n")[0].rstrip(".") or repr(error)
    for rank, reported in enumerate(host.all_gather(cause.encode())):
        if reported:
            raise _Unusable(f"on rank {rank}, {reported.decode()}")
    return result


def _open(group: Group, host: HostGroup, hidden: int, device: torch.device) -> Mailboxes:
    from torch.distributed import _symmetric_memory as symmetric

    shape, rank = mailbox_shape(group.size, _TRIAL_ROWS[-1] * hidden), group.rank
    own = _on_all_ranks(host, lambda: symmetric.empty(shape, dtype=torch.int64, device=device).zero_())

    def meet() -> Mailboxes:
        assert group.handle
        memory = symmetric.rendezvous(own, group.handle)
        boxes = [own if peer == rank else memory.get_buffer(peer, shape, own.dtype) for peer in range(group.size)]
        return Mailboxes(boxes, rank, timeout=0)

    return _on_all_ranks(host, meet)


class _Trial:
    """What follows a sublayer, by both routes: the sum, and the hyper-connection step if the model has one."""

    def __init__(self, group: Group, mailboxes: Mailboxes, ops: Ops, shapes: Shapes, rows: int, rank: int) -> None:
        self._group, self._mailboxes, self._ops, self.rows = group, mailboxes, ops, rows
        generator, copies = torch.Generator(mailboxes.state.device).manual_seed(rank << 8 | rows), shapes.streams
        randn = functools.partial(torch.randn, generator=generator, device=generator.device)
        self.partial = randn(rows, shapes.hidden).bfloat16()
        self._streams, self._norm = randn(rows, copies, shapes.hidden).bfloat16(), randn(shapes.hidden).bfloat16()
        self._mix, self._reader = randn(rows, (2 + copies) * copies), None
        if shapes.own_reads:
            self._reader = HyperWeights(randn(copies, copies * shapes.hidden) / 128, randn(copies), randn(1), 0, 0, 0)

    def total(self) -> Tensor:
        return self._group.all_reduce(self.partial)

    def by_collectives(self) -> Tensor:
        output = self.total()
        if not self._streams.numel():
            return output
        step = functools.partial(self._ops.hyper_enter, reader=self._reader) if self._reader else self._ops.hyper_step
        return step(self._streams, output, self._mix, self._norm, 0.0)[1]

    def by_mailboxes(self) -> Tensor:
        if not self._streams.numel():
            return self._mailboxes.all_reduce(self.partial)
        step = (self._mix, self._norm, 0.0, self._reader)
        return self._ops.sum_and_step(self._streams, self.partial, self._mailboxes, *step)[1]


def _check(trials: list[_Trial], mailboxes: Mailboxes, host: HostGroup) -> None:
    def compare(trial: _Trial, total: Tensor, expected: Tensor) -> None:
        same = trial.by_mailboxes().equal(expected) & mailboxes.all_reduce(trial.partial).equal(total)
        _check_answered(mailboxes)
        if not same:
            raise ArithmeticError(f"a sum of {trial.rows} rows through it was wrong")

    # Until there is a timeout, these calls wait for nobody. So no rank's compiling counts against it.
    _on_all_ranks(host, lambda: (trials[0].by_mailboxes(), mailboxes.all_reduce(trials[0].partial)))
    mailboxes.set_timeout(_TRIAL_TIMEOUT)
    for trial in trials:
        expected = trial.total(), trial.by_collectives()
        _on_all_ranks(host, functools.partial(compare, trial, *expected))


def _check_answered(mailboxes: Mailboxes) -> None:
    if mailboxes.missing_rank() is not None:
        raise TimeoutError(f"what another GPU wrote there did not arrive within {mailboxes.timeout:g} s")


def _race(trials: list[_Trial], host: HostGroup, in_graphs: bool) -> tuple[int, str]:
    """Up to how many rows the mailboxes are faster, and the times in words."""
    most, times = 0, []
    for trial in trials:
        ours, theirs = (_microseconds(route, host, in_graphs) for route in (trial.by_mailboxes, trial.by_collectives))
        times.append(f"{trial.rows}: {ours:.1f} us against {theirs:.1f}")
        if ours >= theirs:
            break
        most = trial.rows
    return most, f"by rows, {'; '.join(times)}"


def _microseconds(route: Callable[[], Tensor], host: HostGroup, in_graphs: bool) -> float:
    """Of one call, on the slowest rank."""

    def calls(count: int) -> None:
        for _ in range(count):
            route()

    run: Callable[[int], None] = calls
    if in_graphs:
        with capturing():
            run = Buckets(calls, [_TIMED_CALLS], torch.cuda.graph_pool_handle())
    times = []
    for _ in range(_TIMINGS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        run(_TIMED_CALLS)  # brings the ranks together, and lets the host get ahead
        start.record()
        run(_TIMED_CALLS)
        end.record()
        end.synchronize()
        times.append(round(start.elapsed_time(end) * 1e6))
    return max(nanoseconds for (nanoseconds,) in host.all_gather_integers([min(times)])) / 1e3 / _TIMED_CALLS

"""The ranks' one exchange in each step. It runs on the hosts, while the devices compute the step before.

It carries the front's messages from rank 0, the groups' outputs back, the shape of each group's batch, which
grammars and host cache copies are done, and digests that show a rank that has diverged, before any token that is
computed from its differing one leaves.
"""

import itertools
import zlib

import msgspec

from sgl_engram.batch.schedule_batch import ScheduleBatch, StepShape
from sgl_engram.configs.errors import StartupError
from sgl_engram.disaggregation.pool_copies import KVCopy
from sgl_engram.distributed.completions import Completions
from sgl_engram.distributed.consistency import find_outlier
from sgl_engram.distributed.groups import Parallel
from sgl_engram.distributed.step_exchange import Exchange, GlooExchange
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.messages import Generate, Outputs, ToFront, ToScheduler
from sgl_engram.scheduler.dp_router import DataParallelRouter

_IDLE_WAIT_S = 1.0  # the other ranks wait for rank 0 meanwhile, so this also is their heartbeat
_QUIET_ROUNDS = 2  # before it waits: the work that a message makes may only show in the second round after it


class _Report(msgspec.Struct, array_like=True):
    busy: bool
    tokens_digest: int
    batches_digest: int
    shape: StepShape | None
    copies: list[KVCopy]
    completed: list[int]
    to_front: bytes  # from a group's first rank. Only rank 0 decodes it
    to_schedulers: bytes  # from rank 0


_REPORTS = msgspec.msgpack.Decoder(_Report)


class Ranks:
    """The schedulers of a group get the same messages before the same step, and so they decide alike.

    Data-parallel groups need each other's shapes, so they exchange in `agree`. A lone group does so in `receive`, which
    gets a new request into the very next batch.
    """

    def __init__(
        self,
        parallel: Parallel,
        stages: int,
        channel: Channel | None = None,
        router: DataParallelRouter | None = None,
        completions: Completions | None = None,
        exchange: Exchange | None = None,
    ) -> None:
        """Without a `channel` there is no front, as in the warm-up."""
        self._layout, self._stages, self._has_front = parallel.layout, stages, channel is not None
        self._all_gather, self._completions = exchange or GlooExchange(parallel.host), completions or Completions()
        self._channel, self._router = channel if self._layout.rank == 0 else None, router
        self._inbox: list[ToScheduler] = []
        self._outbox: list[ToFront] = []
        self._tokens_digest = self._batches_digest = self._quiet_rounds = 0
        self._busy = False
        self.relays_outputs = self._layout.dp_size > 1  # if so, they wait for the next exchange
        self.any_group_busy = False  # in the last round

    def send(self, message: ToFront) -> None:
        if isinstance(message, Outputs) and self._layout.attention.count > 1:
            tokens = [(output.id, output.token_ids) for output in message.outputs]
            self._tokens_digest = _digest(tokens, self._tokens_digest)
        if self.relays_outputs and self._layout.attention.index == 0:
            self._outbox.append(message)
        elif self._channel:
            self._channel.send(message)

    def receive(self, busy: bool) -> list[ToScheduler]:
        """All ranks call this once before each step. A round waits a while for news only if no group is `busy`."""
        if self._channel and self._layout.tp_size == 1:
            return self._channel.receive(0 if busy else _IDLE_WAIT_S)
        self._busy = busy
        if self._layout.dp_size == 1:
            self._exchange(busy, None, [])
        messages, self._inbox = self._inbox, []
        return messages

    def agree(self, batch: ScheduleBatch, copies: list[KVCopy], busy: bool) -> tuple[StepShape, list[KVCopy]]:
        """All ranks call this in every round, with an empty batch if they are idle. Returns all groups' `copies`."""
        own = StepShape.of(batch, self._stages)
        if self._layout.attention.count > 1:
            spans = [(span.req.id, span.run.allocation.slot, span.start, span.end) for span in batch.spans]
            self._batches_digest = _digest((spans, own, copies), self._batches_digest)
        if self._layout.dp_size == 1:
            if self._completions.waiting and not self._has_front:  # so nobody calls `receive`
                self._exchange(busy, None, [])
            return own, copies
        groups = self._exchange(busy or self._busy, own, copies)[:: self._layout.attention.count]
        self.any_group_busy = any(report.busy for report in groups)
        return _covering([report.shape for report in groups if report.shape]), [
            copy for report in groups for copy in report.copies
        ]

    def _exchange(self, busy: bool, shape: StepShape | None, copies: list[KVCopy]) -> list[_Report]:
        layout, outbox, self._outbox = self._layout, self._outbox, []
        busy = busy or bool(outbox)
        messages = self._read_front(wait=not busy and self._quiet_rounds >= _QUIET_ROUNDS)
        to_front = msgspec.msgpack.encode(outbox) if outbox and layout.rank else b""
        to_schedulers = msgspec.msgpack.encode(messages) if messages else b""
        digests = self._tokens_digest, self._batches_digest
        own = _Report(busy, *digests, shape, copies, self._completions.report(), to_front, to_schedulers)
        reports = list(map(_REPORTS.decode, self._all_gather(msgspec.msgpack.encode(own))))
        self._check_digests(reports)
        self._completions.settle([reports[rank].completed for rank in layout.requests.of(layout.tp_size)])

        self._quiet_rounds = 0 if any(each.busy or each.to_schedulers for each in reports) else self._quiet_rounds + 1
        if layout.rank and reports[0].to_schedulers:
            messages = msgspec.msgpack.decode(reports[0].to_schedulers, type=list[ToScheduler])
        self._inbox += [m for m in messages if not isinstance(m, Generate) or (m.dp_rank or 0) == layout.requests.index]
        if self._channel:
            for report in (report for report in reports if report.to_front):
                outbox += msgspec.msgpack.decode(report.to_front, type=list[ToFront])
            for message in self._router.merge(outbox) if self._router else outbox:
                self._channel.send(message)
        return reports

    def _read_front(self, wait: bool) -> list[ToScheduler]:
        messages = self._channel.receive(_IDLE_WAIT_S if wait else 0) if self._channel else []
        return list(map(self._router.route, messages)) if self._router else messages

    def _check_digests(self, reports: list[_Report]) -> None:
        size = self._layout.attention.count
        for first in range(0, len(reports), size) if size > 1 else ():
            group = reports[first : first + size]
            for what, digests in (
                ("drawn other tokens", [report.tokens_digest for report in group]),
                ("scheduled another batch", [report.batches_digest for report in group]),
            ):
                if found := find_outlier(digests):
                    odd, usual = (first + index for index in found)
                    raise StartupError(
                        f"The ranks have diverged: rank {odd} has {what} than rank {usual}. Replies would be wrong "
                        "from here on, so the server stops. Check that rank's GPU and its host's memory."
                    )


def _covering(shapes: list[StepShape]) -> StepShape:
    return StepShape(
        rows=list(map(max, itertools.zip_longest(*(shape.rows for shape in shapes), fillvalue=0))),
        prefilling=any(shape.prefilling for shape in shapes),
        drafting=max(shape.drafting for shape in shapes),
        decoding=any(shape.decoding for shape in shapes),
    )


def _digest(value: object, running: int) -> int:
    return zlib.crc32(msgspec.msgpack.encode(value), running)

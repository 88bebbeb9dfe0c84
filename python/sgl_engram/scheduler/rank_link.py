"""Carrying the front's messages to every rank's scheduler, and their replies back, through rank 0."""

from collections import Counter, defaultdict

import msgspec

from sgl_engram.distributed.groups import Parallel
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.messages import Cancel, ControlReply, Generate, Load, Outputs, ToFront, ToScheduler

_IDLE_WAIT_S = 1.0  # the other ranks wait for rank 0 meanwhile, so this also is their heartbeat


class _Report(msgspec.Struct):
    """What a group's first rank has to say. An idle group with nothing to say sends no bytes."""

    busy: bool
    messages: list[ToFront]


class RankLink:
    """The schedulers of a group get the same messages before the same step, and so they decide alike."""

    def __init__(self, channel: Channel, parallel: Parallel) -> None:
        self._channel, self._host, self._layout = channel, parallel.host, parallel.layout
        self._outbox: list[ToFront] = []
        self._groups = _Groups(parallel.layout.dp_size)

    def send(self, message: ToFront) -> None:
        if self._layout.dp_size > 1 and self._layout.attention.index == 0:
            self._outbox.append(message)
        elif self._layout.rank == 0:
            self._channel.send(message)

    def receive(self, busy: bool) -> list[ToScheduler]:
        """All ranks call this once before each step. It waits a while for news only if no group is `busy`."""
        layout = self._layout
        if layout.dp_size > 1:
            busy = self._relay_reports(busy)
        messages = self._channel.receive(0 if busy else _IDLE_WAIT_S) if layout.rank == 0 else []
        if layout.tp_size == 1:
            return messages
        data = self._host.broadcast(
            msgspec.msgpack.encode(list(map(self._groups.assign, messages))) if messages else b""
        )
        messages = msgspec.msgpack.decode(data, type=list[ToScheduler]) if data else []
        return [m for m in messages if not isinstance(m, Generate) or (m.dp_rank or 0) == layout.requests.index]

    def _relay_reports(self, busy: bool) -> bool:
        report, self._outbox = _Report(busy, self._outbox), []
        speaks = self._layout.attention.index == 0 and (busy or report.messages)
        gathered = self._host.all_gather(msgspec.msgpack.encode(report) if speaks else b"")
        if self._layout.rank:
            return busy
        reports = [msgspec.msgpack.decode(data, type=_Report) for data in gathered if data]
        for message in self._groups.merge([message for report in reports for message in report.messages]):
            self._channel.send(message)
        return any(report.busy for report in reports)


class _Groups:
    """Makes several groups' schedulers look like one."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._homes: dict[int, int] = {}  # of the open requests
        self._open = Counter(dict.fromkeys(range(count), 0))

    def assign(self, message: ToScheduler) -> ToScheduler:
        if self._count > 1 and isinstance(message, Generate):
            home = min(self._open, key=self._open.__getitem__) if message.dp_rank is None else message.dp_rank
            self._homes[message.id] = home
            self._open[home] += 1
            return msgspec.structs.replace(message, dp_rank=home)
        if isinstance(message, Cancel):
            self._close(message.ids)
        return message

    def merge(self, messages: list[ToFront]) -> list[ToFront]:
        """Every group answers a command in the same round, and the front gets one answer."""
        outputs = [output for message in messages if isinstance(message, Outputs) for output in message.outputs]
        self._close([output.id for output in outputs if output.finish])
        answers = defaultdict(list)
        for message in messages:
            if isinstance(message, ControlReply):
                answers[message.id].append(message)
        merged: list[ToFront] = [Outputs(outputs)] if outputs else []
        for number, replies in answers.items():
            totals = {name: sum(getattr(reply.load, name) for reply in replies) for name in Load.__struct_fields__}
            load = msgspec.convert(totals | {"paused": replies[0].load.paused}, Load)
            error = next((reply.error for reply in replies if reply.error), None)
            merged.append(ControlReply(number, load, error, [reply.load for reply in replies], replies[0].unfit))
        return merged

    def _close(self, ids: list[int]) -> None:
        self._open.subtract(self._homes.pop(number) for number in ids if number in self._homes)

"""The `torch.distributed` group through which a trainer, its rank 0, broadcasts weights."""

import collections
import contextlib
import datetime
import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.ranks import Rendezvous
from sgl_engram.distributed.initialize import choose_interface
from sgl_engram.distributed.receive_buffers import MarkedBuffer, ReceiveBuffer, UntouchedBuffer, checksums

_NCCL_ERRORS = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
# Broadcasts that are queued at once. Gloo would start the next one's timeout while it waits for the one before.
_QUEUE_DEPTH = {"gloo": 1, "nccl": 64}


class Broadcast(NamedTuple):
    label: str
    nbytes: int
    invalid_last_byte: int | None  # one that valid data never ends in, if there is any
    checksum: int | None  # of what the trainer means to send, if it has said


class TrainerGroup:
    """Joining, and each broadcast, may take `timeout` seconds. After a failure the group can only be closed."""

    def __init__(
        self,
        name: str,
        rendezvous: Rendezvous,
        size: int,
        own_ranks: int,
        backend: str,
        device: torch.device,
        timeout: float,
    ) -> None:
        if backend not in _QUEUE_DEPTH:
            raise StartupError(f"The backend must be nccl or gloo, not {backend!r}.")
        if backend == "nccl" and device.type != "cuda":
            raise StartupError("The nccl backend needs a server on a GPU. Use gloo.")
        self.device = device if backend == "nccl" else torch.device("cpu")  # where tensors arrive
        self._backend, self._timeout = backend, datetime.timedelta(seconds=timeout)
        self._only_server = size == 1 + own_ranks
        self.blind_spot = _blind_spot(backend, self._only_server)
        joined = []
        self._in_time(
            lambda _: joined.append(self._connect(name, rendezvous, size, backend)),
            f"meeting it at {rendezvous.host}:{rendezvous.port}",
        )
        self._group = joined.pop()

    @property
    def closed(self) -> bool:
        return self._group is None

    def receive(self, expected: Sequence[Broadcast], on_progress: Callable[[], None]) -> list[Tensor]:
        """The bytes of each broadcast, in order."""
        buffers, depth = list(map(self._buffer, expected)), _QUEUE_DEPTH[self._backend]

        def receive_all(report_progress: Callable[[], None]) -> None:
            group, unposted, posted = self._group, collections.deque(buffers), collections.deque[Any]()
            while unposted or posted:
                while unposted and len(posted) < depth:
                    posted.append(group.broadcast(unposted.popleft().memory, 0))
                posted.popleft().wait(self._queued_timeout)
                report_progress()

        self._in_time(receive_all, "receiving its tensors", on_progress)
        for (label, *_), buffer in zip(expected, buffers, strict=True):
            if buffer.too_short():
                raise StartupError(
                    f"The trainer broadcast fewer bytes for {label} than its listed dtype and shape take, "
                    "or its last value is not finite."
                )
            if buffer.too_long():
                raise StartupError(
                    f"The trainer broadcast more bytes for {label} than its listed dtype and shape take."
                )
        received = [buffer.data for buffer in buffers]
        self._compare_checksums(expected, received)
        return received

    def close(self) -> None:
        """An orderly shutdown would wait for a trainer that may be gone."""
        if not self.closed:
            last_reference, self._group = [self._group], None  # dropped on the thread, since the destructor may block
            with contextlib.suppress(StartupError):
                self._in_time(lambda _: last_reference.pop().abort(), "leaving its group")

    def _compare_checksums(self, expected: Sequence[Broadcast], received: Sequence[Tensor]) -> None:
        if expected[0].checksum is None:
            return
        for broadcast, checksum in zip(expected, checksums(received), strict=True):
            if checksum != broadcast.checksum:
                raise StartupError(
                    f"What arrived for {broadcast.label} has the checksum {checksum}, not {broadcast.checksum}. The "
                    "trainer broadcast fewer or more bytes than its listed dtype and shape take, or another tensor."
                )

    @property
    def _queued_timeout(self) -> datetime.timedelta:
        """Torch counts from when a broadcast is queued, so its own limit must cover all that are ahead."""
        return _QUEUE_DEPTH[self._backend] * self._timeout

    def _buffer(self, expected: Broadcast) -> ReceiveBuffer:
        if self._backend == "nccl":  # which would overwrite any mark
            return ReceiveBuffer(expected.nbytes, self.device)
        if expected.invalid_last_byte is None:
            return UntouchedBuffer(expected.nbytes)
        # Ranks pass their whole buffer on, so spare room could abort another server that has none.
        return MarkedBuffer(expected.nbytes, expected.invalid_last_byte, spare=self._only_server)

    def _connect(self, name: str, rendezvous: Rendezvous, size: int, backend: str) -> Any:
        choose_interface(rendezvous.host, rendezvous.port)
        variable = f"{backend.upper()}_SOCKET_IFNAME"
        if os.environ.get(variable) == "lo" and not _is_this_machine(rendezvous.host):
            raise OSError(f"the ranks listen only on loopback; start the server with {variable} set to an interface")
        store = dist.TCPStore(rendezvous.host, rendezvous.port, size, False, self._timeout)  # type: ignore[attr-defined]
        # Trainers put the name before their keys, and torch then adds it again, and the device.
        keys = dist.PrefixStore(f"{name}/{name}//{self.device.type}/", store)  # type: ignore[attr-defined]
        if backend == "gloo":
            return dist.ProcessGroupGloo(keys, rendezvous.rank, size, self._timeout)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = 2 * self._queued_timeout  # so that its watchdog leaves the deadline to this class
        with _surviving_nccl_errors():
            return dist.ProcessGroupNCCL(keys, rendezvous.rank, size, options)

    def _in_time(
        self, work: Callable[[Callable[[], None]], None], doing: str, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """Each time that `work` calls its argument, the timeout starts again.

        It runs on a thread that can be abandoned, since some of torch's waits ignore their timeout.
        """
        events = queue.SimpleQueue[str | Exception]()

        def run() -> None:
            try:
                with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
                    work(lambda: events.put("progress"))
                events.put("done")
            except Exception as error:
                events.put(error.with_traceback(None))  # whose frames would keep the group's sockets open

        threading.Thread(target=run, name="trainer", daemon=True).start()
        seconds = self._timeout.total_seconds()
        try:
            while (event := events.get(timeout=seconds)) == "progress":
                on_progress()
        except queue.Empty:
            event = f"no answer in {seconds:g} s"
        if event != "done":
            cause = str(event).partition("\n")[0]
            raise StartupError(f"Contact with the trainer failed while {doing}: {cause}")


def _blind_spot(backend: str, only_server: bool) -> str | None:
    """Why a short broadcast could go unnoticed without checksums, if it could."""
    if backend == "nccl":
        return "NCCL fills up a broadcast that is too short with stale bytes"
    if only_server:  # one of its ranks gets each broadcast straight from the trainer and passes nothing on
        return None
    return "another server in the group may fill up a broadcast that is too short and pass it on"


def _is_this_machine(host: str) -> bool:
    family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe, contextlib.suppress(OSError):
        probe.bind(address)
        return True
    return False


@contextlib.contextmanager
def _surviving_nccl_errors() -> Iterator[None]:
    """By default torch ends a process whose peer is lost. A group reads this variable when it is made."""
    before, os.environ[_NCCL_ERRORS] = os.environ.get(_NCCL_ERRORS), "2"  # clean up only
    try:
        yield
    finally:
        del os.environ[_NCCL_ERRORS]
        os.environ.update({} if before is None else {_NCCL_ERRORS: before})

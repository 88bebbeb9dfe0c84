"""The `torch.distributed` group through which a trainer, its rank 0, broadcasts weights."""

import contextlib
import datetime
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.ranks import Rendezvous
from sgl_engram.distributed.initialize import choose_interface

_Result = TypeVar("_Result")
_NCCL_ERRORS = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_MARK = torch.tensor(list(b"not yet received"), dtype=torch.uint8)


class TrainerGroup:
    """No call takes longer than `timeout` seconds. After one has failed, the group can only be closed."""

    def __init__(
        self, name: str, rendezvous: Rendezvous, size: int, backend: str, device: torch.device, timeout: float
    ) -> None:
        if backend not in ("nccl", "gloo"):
            raise StartupError(f"The backend must be nccl or gloo, not {backend!r}.")
        if backend == "nccl" and device.type != "cuda":
            raise StartupError("The nccl backend needs a server on a GPU. Use gloo.")
        self.device = device if backend == "nccl" else torch.device("cpu")  # where tensors arrive
        self._timeout = datetime.timedelta(seconds=timeout)
        self._group = self._in_time(
            lambda: self._connect(name, rendezvous, size, backend), f"meeting it at {rendezvous.host}:{rendezvous.port}"
        )

    def receive(self, tensors: Mapping[str, Tensor]) -> None:
        """One broadcast for each, in order."""
        group, buffers = self._group, {name: tensor.view(-1).view(torch.uint8) for name, tensor in tensors.items()}
        # Gloo takes a broadcast that is too short without complaint, and leaves the rest of the buffer as it was.
        tails = {name: raw[-len(_MARK) :] for name, raw in buffers.items() if raw.is_cpu and len(raw) >= len(_MARK)}
        for tail in tails.values():
            tail.copy_(_MARK)

        def receive_all() -> None:
            for work in [group.broadcast(raw, 0) for raw in buffers.values()]:
                work.wait(self._timeout)

        self._in_time(receive_all, "receiving its tensors")
        if short := [name for name, tail in tails.items() if tail.equal(_MARK)]:
            raise StartupError(
                f"The trainer broadcast fewer bytes for {short[0]} than its listed dtype and shape take."
            )

    def close(self) -> None:
        """An orderly shutdown would wait for a trainer that may be gone."""
        group, self._group = self._group, None
        if group is not None:
            with contextlib.suppress(StartupError):
                self._in_time(group.abort, "leaving its group")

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
        options._timeout = 2 * self._timeout  # so that its watchdog leaves the deadline to this class
        with _surviving_nccl_errors():
            return dist.ProcessGroupNCCL(keys, rendezvous.rank, size, options)

    def _in_time(self, call: Callable[[], _Result], doing: str) -> _Result:
        """Some of torch's waits ignore their timeout, such as NCCL's first, so the thread may have to be left."""
        outcome = Future[_Result]()

        def run() -> None:
            try:
                with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
                    outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="trainer", daemon=True).start()
        try:
            return outcome.result(seconds := self._timeout.total_seconds())
        except (OSError, RuntimeError, ValueError) as error:
            cause = str(error).partition("\n")[0] if outcome.done() else f"no answer in {seconds:g} s"
            raise StartupError(f"Contact with the trainer failed while {doing}: {cause}") from None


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

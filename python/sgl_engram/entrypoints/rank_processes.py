"""Starting this machine's scheduler processes, receiving their messages, and noticing their exit."""

import asyncio
import contextlib
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.hub import is_local
from sgl_engram.configs.nvidia import has_nvidia_gpu
from sgl_engram.configs.ranks import Rendezvous, Share
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints import scheduler_main
from sgl_engram.protocol.channel import FrontChannel
from sgl_engram.protocol.listening import listen
from sgl_engram.protocol.messages import Failed, Heartbeat, Ready, Starting, ToFront

SIGNAL_SECONDS = 0.2  # for a rank to act on one
WATCH_SECONDS = 0.1
_EXIT_SECONDS = 1.0  # from when a dying rank's sockets close until its exit shows

NCCL_DEFAULTS = {
    "NCCL_NVLS_ENABLE": "0",  # NVLink SHARP breaks start-up on some NVSwitch hosts
    "NCCL_CUMEM_ENABLE": "0",  # as in trainers, with which this must agree
    "NCCL_RUNTIME_CONNECT": "0",  # NCCL allocates its buffers at once, before the memory plan is made
}


def child_environment() -> dict[str, str]:
    return NCCL_DEFAULTS | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


def check_machine(args: ServerArgs) -> None:
    """Ranks check their GPU as they start. But a model from the hub is downloaded before that, which can take hours."""
    if args.device != "cpu" and not is_local(args.model_path) and has_nvidia_gpu():
        command = [sys.executable, "-P", "-m", "sgl_engram.model_executor.preflight", json.dumps(args.public())]
        run = subprocess.run(command, env=child_environment(), stdout=subprocess.PIPE, text=True, check=False)
        if run.returncode:
            raise StartupError(run.stdout.strip() or f"The check of the GPU ended with status {run.returncode}.")


class SchedulerProcess:
    """The child and the channel to it. The child dies with the thread that made this object.

    It is a plain subprocess, not a `multiprocessing` one, so the caller's script is never imported a second time.
    """

    def __init__(self, args: ServerArgs, rendezvous: Rendezvous) -> None:
        self.channel, self.rank = FrontChannel(), rendezvous.rank
        self.silence = -math.inf  # seconds for which its heartbeat is overdue
        self.on_heartbeat: Callable[[Heartbeat], None] = lambda _: None
        self._grace = math.inf  # while it starts
        self._has_neighbours = args.tp_size > args.nnodes
        arguments = [
            self.channel.address,
            str(os.getpid()),
            json.dumps(args.public()),
            json.dumps(dataclasses.asdict(rendezvous)),
        ]
        secret = {scheduler_main.SECRET_VARIABLE: args.disaggregation_secret or ""}  # anyone can read a command line
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", scheduler_main.__name__, *arguments],
            stdin=subprocess.DEVNULL,
            env=child_environment() | secret,
            pass_fds=[] if rendezvous.listener is None else [rendezvous.listener],
            start_new_session=True,  # Ctrl-C is for the front to handle
        )

    @property
    def pid(self) -> int:
        return self._child.pid

    async def receive(self) -> list[ToFront]:
        """The next messages other than heartbeats. An exit without a message becomes a `Failed`."""
        while True:
            exited = _exit_reason(self.pid, self.rank)  # before receiving, so that a final message is not missed
            received = await self.channel.receive(WATCH_SECONDS)
            # Counted in waits, not by the clock, so that a stall of the front does not trip the watchdog.
            self.silence += WATCH_SECONDS
            messages: list[ToFront] = []
            for message in received:
                if isinstance(message, Heartbeat):
                    self._grace = message.grace
                    self.on_heartbeat(message)
                else:
                    messages.append(message)
            if received:
                self.silence = -self._grace
            if self._has_neighbours and any(isinstance(message, Failed) for message in messages):
                await asyncio.sleep(_EXIT_SECONDS)  # it may only have lost a rank that died, which is then named first
            if messages:
                return messages
            if exited and not received:
                return [Failed(exited)]

    def dump_stack(self) -> None:
        """Has it write its main thread's stack to its standard error, even if it has been stopped."""
        # In turn, since a signal goes to the main thread only once that is awake, and stacks must not mingle.
        for number in (signal.SIGCONT, scheduler_main.DUMP_SIGNAL):
            os.kill(self._child.pid, number)
            time.sleep(SIGNAL_SECONDS)

    def close(self) -> None:
        # It has nothing to save. Its group includes any compiler that it has started, which may have outlived it.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        self.channel.close()


@contextlib.contextmanager
def rank_processes(args: ServerArgs) -> Iterator[list[SchedulerProcess]]:
    """One for each of this machine's ranks, in order."""
    host, _, port = (args.dist_init_addr or f"127.0.0.1:{args.nccl_port or 0}").rpartition(":")
    rendezvous = Rendezvous(0, host.strip("[]"), int(port))
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as until_started:
            if args.tp_size > 1 and args.node_rank == 0:
                # Left to itself, torch would listen on every interface.
                listener = until_started.enter_context(listen(rendezvous.host, rendezvous.port))
                rendezvous = Rendezvous(0, rendezvous.host, listener.getsockname()[1], listener.fileno())
            places = [
                Rendezvous(rank, rendezvous.host, rendezvous.port) if rank else rendezvous
                for rank in Share(args.node_rank, args.nnodes).of(args.tp_size)
            ]
            processes = [stack.enter_context(contextlib.closing(SchedulerProcess(args, each))) for each in places]
        yield processes


async def all_ready(processes: list[SchedulerProcess], on_phase: Callable[[str], None] = lambda _: None) -> Ready:
    """Raises as soon as any of them fails. `on_phase` is told each phase that one of them begins."""

    async def ready(process: SchedulerProcess) -> Ready:
        while isinstance(message := (await process.receive())[-1], Starting):
            on_phase(message.phase)
        if not isinstance(message, Ready):
            raise StartupError(message.message if isinstance(message, Failed) else f"A scheduler began with {message}.")
        return message

    tasks = [asyncio.create_task(ready(process)) for process in processes]
    try:
        return (await asyncio.gather(*tasks))[0]
    finally:
        for task in tasks:
            task.cancel()


def _exit_reason(pid: int, rank: int) -> str | None:
    """None while the child lives. It is not reaped, so that its group's id cannot pass to a stranger."""
    try:
        exited = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # the program that embeds an engine reaps all children
        return f"The scheduler of rank {rank} has ended."
    if exited is None:
        return None
    status = exited.si_status
    if exited.si_code == os.CLD_EXITED:
        return f"The scheduler of rank {rank} exited with status {status}."
    hint = ", perhaps for lack of memory" if status == signal.SIGKILL else ""
    return f"The scheduler of rank {rank} was ended by signal {status} ({signal.strsignal(status)}){hint}."

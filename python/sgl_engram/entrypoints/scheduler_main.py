"""The scheduler process's entry: `python -m THIS ADDRESS FRONT_PID SETTINGS_JSON RENDEZVOUS_JSON`."""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import json
import os
import signal
import sys
from types import ModuleType

from sgl_engram.configs.ranks import Rendezvous
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.logs import configure_logging
from sgl_engram.protocol.channel import SchedulerChannel

PR_SET_PDEATHSIG = 1
DUMP_SIGNAL = signal.SIGUSR1
SCHEDULER_MODULE = "sgl_engram.scheduler.process"
SECRET_VARIABLE = "_SGL_ENGRAM_SECRET"
SUBSTITUTE_VARIABLE = "_SGL_ENGRAM_SCHEDULER"  # lets tests and benchmarks name another module with a `serve`


def die_with(front_pid: int) -> None:
    """Has the kernel kill this process when the front ends, which works even in the middle of a long C call."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        raise OSError(ctypes.get_errno(), "Cannot tie the scheduler's life to the front's")
    if os.getppid() != front_pid:  # it ended before we asked
        sys.exit(1)


def _import_without_gc(name: str) -> ModuleType:
    """Importing torch leaves no garbage, and looking for some takes a tenth of its time."""
    gc.disable()
    module = importlib.import_module(name)
    gc.freeze()
    gc.enable()
    return module


def main(address: str, front_pid: str, settings: str, place: str) -> None:
    die_with(int(front_pid))
    faulthandler.enable()
    # Its handler needs no GIL, so it could crash on the frames of another thread that is running.
    faulthandler.register(DUMP_SIGNAL, all_threads=False)
    args = ServerArgs(**json.loads(settings), disaggregation_secret=os.environ.pop(SECRET_VARIABLE, "") or None)
    rendezvous = Rendezvous(**json.loads(place))
    configure_logging(args, quiet=args.layout(rendezvous.rank).machine.index > 0)
    with contextlib.closing(SchedulerChannel(address)) as channel:
        _import_without_gc(os.environ.get(SUBSTITUTE_VARIABLE, SCHEDULER_MODULE)).serve(args, channel, rendezvous)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What a rank does between steps besides scheduling: showing that it is alive, profiles, and new weights."""

import logging
import math
import time
from collections.abc import Callable

from sgl_engram.managers.profiler import ProfileError, Profiler
from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.model_loader.updates import UpdateBroken, UpdateRefused
from sgl_engram.protocol import messages
from sgl_engram.protocol.messages import PULSE_SECONDS, Chore, Pulse

logger = logging.getLogger(__name__)


class Upkeep:
    """All ranks make the same calls in the same round. `tell` reaches this rank's own machine's front."""

    def __init__(self, runner: ModelRunner, profiler: Profiler, tell: Callable[[Pulse], None]) -> None:
        self._runner, self._profiler, self._tell = runner, profiler, tell
        self._pulse_due = self._grace = 0.0
        runner.updater.on_progress = self._pulse

    @property
    def unfit(self) -> str | None:
        return self._runner.updater.unfit

    def end_round(self) -> None:
        self._pulse()
        if self._profiler.end_round() and (error := self.do(messages.StopProfile())):
            logger.error("%s", error)

    def do(self, chore: Chore) -> str | None:
        """Returns why it failed, if it did on any rank."""
        self._pulse(math.inf)  # nothing tells how far a trace has got, but an update goes on to name its own limits
        try:
            self._do(chore)
        except (ProfileError, UpdateRefused, UpdateBroken) as error:
            return str(error)
        finally:
            self._pulse()
        return None

    def _pulse(self, grace: float = 0.0) -> None:
        if (now := time.monotonic()) >= self._pulse_due or grace != self._grace:
            self._tell(Pulse(grace))
            self._pulse_due, self._grace = now + PULSE_SECONDS, grace

    def _do(self, chore: Chore) -> None:
        updater, images = self._runner.updater, self._runner.images
        if images and isinstance(chore, messages.LoadWeights | messages.ReceiveWeights):
            images.clear()
        match chore:
            case messages.LoadWeights(model_path):
                updater.from_disk(model_path)
            case messages.ReceiveWeights(group_name, names, dtypes, shapes):
                updater.from_group(group_name, names, dtypes, shapes)
            case messages.JoinGroup(group_name, address, port, rank_offset, world_size, backend):
                updater.join_group(group_name, address, port, rank_offset, world_size, backend)
            case messages.LeaveGroup(group_name):
                updater.leave_group(group_name)
            case messages.StartProfile():
                self._profiler.start(chore)
            case messages.StopProfile():
                self._profiler.stop()

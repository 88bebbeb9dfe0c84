"""What a rank does between steps besides scheduling: showing that it is alive, profiles, and new weights."""

import logging
import math
import time
from collections.abc import Callable

from sgl_engram.model_executor.model_runner import ModelRunner
from sgl_engram.model_loader.updates import UpdateBroken, UpdateRefused
from sgl_engram.protocol import messages
from sgl_engram.protocol.messages import HEARTBEAT_SECONDS, ControlReply, Heartbeat, Load, MaintenanceCommand
from sgl_engram.scheduler.profiler import ProfileError, Profiler

logger = logging.getLogger(__name__)

_SLOWER_THAN_PLANNED = 10  # that a disk or a link may be, before the watchdog's own time begins


class Maintenance:
    """All ranks make the same calls in the same round. `send` reaches this rank's own machine's front."""

    def __init__(
        self,
        runner: ModelRunner,
        profiler: Profiler,
        send: Callable[[Heartbeat], None],
        copy_seconds: Callable[[int], float] = lambda rows: 0.0,
    ) -> None:
        """`copy_seconds` is how long a step of so many rows may wait for experts."""
        self._runner, self._profiler, self._send, self._copy_seconds = runner, profiler, send, copy_seconds
        self._heartbeat_due = self._grace = self._step_grace = 0.0
        runner.updater.on_progress = self._heartbeat

    def answer(self, number: int, command: MaintenanceCommand, load: Load) -> ControlReply:
        updater = self._runner.updater
        before, error = updater.known_identity, self.do(command)
        changed = before is None or before != updater.known_identity
        return ControlReply(number, load, error, unfit=updater.unfit, weights_changed=changed)

    def begin_step(self, rows: int) -> None:
        """A step that reads its experts from disk can take minutes, and must not look like a hang."""
        seconds = self._copy_seconds(rows)
        self._step_grace = _SLOWER_THAN_PLANNED * seconds if seconds > HEARTBEAT_SECONDS else 0.0
        if self._step_grace:
            self._heartbeat(self._grace + self._step_grace)

    def end_round(self, stepped: bool) -> None:
        self._heartbeat(self._step_grace if stepped else 0.0)  # the next round waits for this one's step
        if stepped and self._profiler.count_step() and (error := self.do(messages.StopProfile())):
            logger.error("%s", error)

    def do(self, command: MaintenanceCommand) -> str | None:
        """Returns why it failed, if it did on any rank."""
        self._heartbeat(math.inf)  # nothing tells how far a trace has got, but an update goes on to name its own limits
        try:
            self._do(command)
        except (ProfileError, UpdateRefused, UpdateBroken) as error:
            return str(error)
        finally:
            self._heartbeat()
        return None

    def _heartbeat(self, grace: float = 0.0) -> None:
        if (now := time.monotonic()) >= self._heartbeat_due or grace != self._grace:
            self._send(Heartbeat(grace))
            self._heartbeat_due, self._grace = now + HEARTBEAT_SECONDS, grace

    def _do(self, command: MaintenanceCommand) -> None:
        updater, images = self._runner.updater, self._runner.images
        if images and isinstance(command, messages.LoadWeights | messages.ReceiveWeights):
            images.clear()
        match command:
            case messages.LoadWeights(model_path):
                updater.from_disk(model_path)
            case messages.ReceiveWeights(group_name, names, dtypes, shapes, checksums):
                updater.from_group(group_name, names, dtypes, shapes, checksums)
            case messages.JoinGroup(group_name, address, port, rank_offset, world_size, backend):
                updater.join_group(group_name, address, port, rank_offset, world_size, backend)
            case messages.LeaveGroup(group_name):
                updater.leave_group(group_name)
            case messages.CloseGroups():
                updater.close_groups()
            case messages.StartProfile():
                self._profiler.start(command)
            case messages.StopProfile():
                self._profiler.stop()

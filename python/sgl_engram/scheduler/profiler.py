"""Recording every rank's steps with torch's profiler."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from sgl_engram.distributed.groups import Parallel
from sgl_engram.protocol.messages import StartProfile

logger = logging.getLogger(__name__)


class ProfileError(Exception):
    """Its message is meant for whoever asked for the profile."""


@dataclass
class _Recording:
    profile: profile
    path: Path
    steps_left: int | None


class Profiler:
    """All ranks call its methods together."""

    def __init__(self, parallel: Parallel, device: torch.device) -> None:
        self._parallel, self._device = parallel, device
        self._recording: _Recording | None = None

    def count_step(self) -> bool:
        """Returns whether the recording now has all the steps that were asked for."""
        recording = self._recording
        if recording is None or recording.steps_left is None:
            return False
        recording.steps_left -= 1
        return not recording.steps_left

    def start(self, request: StartProfile) -> None:
        if self._recording:
            raise ProfileError("A profile is already being taken. Call /stop_profile first.")
        offered = {"CPU": ProfilerActivity.CPU} | (
            {"GPU": ProfilerActivity.CUDA} if self._device.type == "cuda" else {}
        )
        if not (activities := [activity for name, activity in offered.items() if name in request.activities]):
            raise ProfileError("This server uses no GPU, so `activities` must include CPU.")
        path = Path(f"{request.stem}-TP-{self._parallel.layout.rank}.trace.json.gz")
        with self._writing_to(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        recorder = profile(activities=activities, with_stack=request.with_stack, record_shapes=request.record_shapes)
        self._recording = _Recording(recorder, path, request.num_steps)
        recorder.start()

    def stop(self) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            raise ProfileError("No profile is being taken.")
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        recording.profile.stop()
        partial = recording.path.with_name(f".{recording.path.name}")  # so that nobody reads half a trace
        with self._writing_to(partial.parent):
            recording.profile.export_chrome_trace(str(partial))
            partial.replace(recording.path)
        logger.info("Wrote the trace %s", recording.path)

    @contextlib.contextmanager
    def _writing_to(self, folder: Path) -> Iterator[None]:
        """If this fails on any rank, all of them raise."""
        own = ""
        try:
            yield
        except (OSError, RuntimeError) as error:
            own = f"Traces cannot be written to {folder}: {error}"
        if first := next(filter(None, self._parallel.host.all_gather(own.encode(errors="replace"))), None):
            raise ProfileError(first.decode())

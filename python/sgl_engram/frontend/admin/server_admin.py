"""The admin calls: pauses, cache flushes, weight updates and profiles."""

import asyncio
import functools
import logging
import os
import tempfile
import time
from collections.abc import Callable, Coroutine, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, ParamSpec

from sgl_engram.configs.flags import PROFILE_FOLDER
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.admin import requests
from sgl_engram.frontend.control import ControlCalls
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.live_samples import LiveSamples
from sgl_engram.frontend.requests import checked, refuse_unsupported
from sgl_engram.protocol import messages

logger = logging.getLogger(__name__)

P = ParamSpec("P")
Fields = Mapping[str, Any]
PauseMode = Literal["abort", "retract", "in_place"]

RETRY_SECONDS = 0.05


def _shielded(work: Callable[P, Coroutine[Any, Any, str]]) -> Callable[P, Coroutine[Any, Any, str]]:
    """The scheduler finishes a command even if its caller disconnects, so the front's bookkeeping must too."""

    @functools.wraps(work)
    async def shielded(*args: P.args, **kwargs: P.kwargs) -> str:
        task = asyncio.create_task(work(*args, **kwargs))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # the caller may be gone
        return await asyncio.shield(task)

    return shielded


class ServerAdmin:
    """The methods that take `fields` read them as their routes do, and return a message for the caller."""

    def __init__(
        self, args: ServerArgs, controls: ControlCalls, live: LiveSamples, abort: Callable[[str], None]
    ) -> None:
        self.model_path, self._disaggregated = args.model_path, args.disaggregation_mode != "null"
        self._controls, self._live, self._abort = controls, live, abort
        self._update_lock = asyncio.Lock()  # generation cannot resume while it is held
        self._paused: PauseMode | None = None
        self._update_open = False
        self._unfit: str | None = None  # why the weights must not be run

    @property
    def refusal(self) -> str | None:
        """Why a request can neither run now nor wait for its turn."""
        return None if self._paused or self._live.holding else self._unfit

    async def abort(self, rid_prefix: str) -> None:
        """Ends the samples whose rid starts so. Their readers keep what they have."""
        self._abort(rid_prefix)

    async def flush_cache(self, timeout: float = 0) -> None:
        """Empties the prefix cache, waiting up to `timeout` seconds for running requests to end."""
        deadline = time.monotonic() + timeout
        while refusal := (await self._controls.call(messages.FlushCache())).error:
            if not time.monotonic() < deadline:
                raise RequestError(refusal)
            await asyncio.sleep(RETRY_SECONDS)

    @_shielded
    async def pause(self, mode: PauseMode) -> str:
        if mode == "abort":
            self._abort("")
        await self._pause(mode)
        return "Generation is paused."

    @_shielded
    async def resume(self) -> str:
        async with self._update_lock:
            if self._update_open:
                raise RequestError("A weight update is open. Call /end_weight_update first.")
            if self._unfit:
                raise RequestError(self._unfit)
            await self._controls.call(messages.Continue())
            self._paused = None
        return "Generation goes on."

    @_shielded
    async def update_from_disk(self, fields: Fields) -> str:
        refuse_unsupported(fields, ["is_async", "manifest"])
        request = checked(fields, requests.DiskUpdate)
        await self._update(messages.LoadWeights(request.model_path), request)
        return f"The weights are those of {request.model_path}."

    @_shielded
    async def update_from_group(self, fields: Fields) -> str:
        try:
            request = checked(fields, requests.GroupUpdate)
        except RequestError:
            await self.close_groups()
            raise
        tensors = request.names, request.dtypes, request.shapes, request.checksums
        await self._update(messages.ReceiveWeights(request.group_name, *tensors), request)
        return f"{len(request.names)} tensors were received."

    async def close_groups(self) -> None:
        """For a trainer's call that is refused before the ranks see it."""
        await self._run(messages.CloseGroups())

    @_shielded
    async def join_group(self, fields: Fields) -> str:
        group = checked(fields, requests.InitGroupRequest)
        place = group.master_address, group.master_port, group.rank_offset, group.world_size
        await self._run(messages.JoinGroup(group.group_name, *place, group.backend))
        return "The group has met."

    @_shielded
    async def leave_group(self, fields: Fields) -> str:
        await self._run(messages.LeaveGroup(checked(fields, requests.DestroyGroupRequest).group_name))
        return "The group is gone."

    @_shielded
    async def begin_update(self, fields: Fields) -> str:
        """A second call is no error, so that a trainer that has restarted can begin again."""
        request = checked(fields, requests.BeginUpdateRequest)
        async with self._update_lock:
            self._update_open = True
            logger.info("A weight update is open. New requests wait for /end_weight_update.")
            await self._drain(request.abort_all_requests)
        return "Requests are held until /end_weight_update."

    @_shielded
    async def end_update(self, _fields: Fields) -> str:
        async with self._update_lock:
            if not self._update_open:
                raise RequestError("No weight update is open. Call /begin_weight_update first.")
            self._update_open = False
            logger.info("The weight update is closed.")
            await self._release()
            if self._unfit:
                raise RequestError(self._unfit)
        return "The update is complete."

    @_shielded
    async def change_version(self, fields: Fields) -> str:
        request = checked(fields, requests.VersionChange)
        async with self._update_lock:
            if request.abort_all_requests:
                self._live.abort_sent()
            await self._set_version(request.new_version, flush=False)
        return f"The weights are labelled {request.new_version!r}."

    @_shielded
    async def start_profile(self, fields: Fields) -> str:
        refuse_unsupported(fields, ["start_step", "profile_by_stage", "merge_profiles"])
        request = checked(fields, requests.ProfileRequest)
        folder = request.output_dir or os.environ.get(PROFILE_FOLDER) or tempfile.gettempdir()
        name = "-".join(filter(None, [request.profile_prefix, f"{datetime.now():%Y%m%d-%H%M%S-%f}"]))
        stem, detail = str(Path(folder, name).absolute()), (request.with_stack, request.record_shapes)
        await self._run(messages.StartProfile(stem, request.activities, request.num_steps, *detail))
        return f"Profiling. The names of the traces will start with {stem}."

    @_shielded
    async def stop_profile(self, _fields: Fields) -> str:
        await self._run(messages.StopProfile())
        return "The traces are written."

    async def _pause(self, mode: PauseMode) -> None:
        await self._controls.call(messages.Pause(mode))
        self._paused = mode

    async def _run(self, command: messages.MaintenanceCommand) -> None:
        if error := (await self._controls.command(command)).error:
            raise RequestError(error)

    async def _update(
        self, command: messages.LoadWeights | messages.ReceiveWeights, request: requests.WeightUpdate
    ) -> None:
        async with self._update_lock:
            try:
                await self._drain(request.abort_all_requests)
                reply = await self._controls.command(command)
                self._unfit = reply.unfit
                if reply.error:
                    logger.error("The weight update has failed: %s", reply.error)
                    if reply.unfit or (self._disaggregated and reply.weights_changed):  # unserved tensors count too
                        await self._set_version(None, flush=True)
                    raise RequestError(reply.error)
                # Only `in_place` lets state outlive its weights, and never where it would go on to another server.
                may_keep = not reply.weights_changed or (self._paused == "in_place" and not self._disaggregated)
                await self._set_version(request.weight_version, request.flush_cache or not may_keep)
                if isinstance(command, messages.LoadWeights):
                    self.model_path = command.model_path
                if request.keep_pause and not self._paused:
                    await self._pause("retract")  # nothing is running, and `in_place` would let old prefixes stay
            finally:
                await self._release()

    async def _drain(self, abort: bool) -> None:
        """Holds new requests back, and returns once no step can run."""
        self._live.holding = True
        if abort:
            self._live.abort_sent()
        while await self._has_running() and not self._paused:
            await asyncio.sleep(RETRY_SECONDS)

    async def _has_running(self) -> bool:
        """Hand-offs that the scheduler has not seen wait out the update, since the other server may be holding them."""
        if self._disaggregated:
            return bool((await self._controls.call(messages.HoldHandoffs())).error)
        return bool(self._live.sent)

    async def _release(self) -> None:
        if not self._update_open:
            refusal = None if self._paused else self._unfit
            self._live.release(refusal)
            if self._disaggregated:
                await self._controls.call(messages.ReleaseHandoffs(refusal))

    async def _set_version(self, version: str | None, flush: bool) -> None:
        before = self._live.weights
        weights = messages.SetWeightVersion(before.version if version is None else version, before.weight_epoch + flush)
        await self._controls.call(weights)
        self._live.weights = weights
        if weights.version != before.version:
            logger.info("The weight version is now %r.", weights.version)

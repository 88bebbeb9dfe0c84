"""The server as a Python object."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterable
from contextlib import closing
from os import PathLike
from typing import Any, Literal, Self, TypeVar

from sgl_engram.configs.flags import from_keywords
from sgl_engram.entrypoints.engine_calls import Call, ChatCall, GenerateCall, as_json, refuse_unknown
from sgl_engram.entrypoints.engine_thread import EngineThread
from sgl_engram.entrypoints.logs import configure_logging
from sgl_engram.frontend.admin.requests import (
    DEFAULT_GROUP,
    AbortRequest,
    DiskUpdate,
    GroupUpdate,
    InitGroupRequest,
    PauseRequest,
    ProfileRequest,
)
from sgl_engram.frontend.admin.server_admin import ServerAdmin
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.generation import Generation
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.requests import checked
from sgl_engram.frontend.tokenizer_manager import TokenizerManager

T = TypeVar("T")
Outcome = tuple[bool, str]


class Engine:
    """Loads a model and generates from it. The keywords are the server's flags, with underscores.

    Any thread or event loop may call it. A bad request raises ValueError, and a failure of the engine RuntimeError.
    """

    def __init__(self, **flags: Any) -> None:
        self.server_args = from_keywords(flags)
        configure_logging(self.server_args)
        self._thread = EngineThread(self.server_args)
        self._finalizer = weakref.finalize(self, self._thread.stop)

    def generate(self, prompt: str | list[str] | None = None, sampling_params: Any = None, **fields: Any) -> Any:
        """Takes the fields of /generate, with `prompt` for `text`, and returns its reply.

        With `stream=True` it returns an iterator of events. Closing or dropping that aborts the request.
        """
        return self._answer(GenerateCall(prompt, sampling_params, fields))

    async def async_generate(
        self, prompt: str | list[str] | None = None, sampling_params: Any = None, **fields: Any
    ) -> Any:
        """As `generate`, but a stream is an async iterator. Cancelling the call aborts the request."""
        return await self._async_answer(GenerateCall(prompt, sampling_params, fields))

    def chat(self, messages: list[Any], **fields: Any) -> Any:
        """Takes the fields of /v1/chat/completions, and returns its reply or, with `stream=True`, its chunks."""
        return self._answer(ChatCall(messages, fields, self.server_args))

    async def async_chat(self, messages: list[Any], **fields: Any) -> Any:
        """As `chat`, but a stream is an async iterator. Cancelling the call aborts the request."""
        return await self._async_answer(await asyncio.to_thread(ChatCall, messages, fields, self.server_args))

    def abort_request(self, rid: str | None = None, abort_all: bool = False) -> None:
        """Ends the requests whose rid starts with `rid`. They return what they have."""
        prefix = checked({"rid": rid, "abort_all": abort_all}, AbortRequest).prefix
        self._wait(lambda manager: manager.admin.abort(prefix))

    def flush_cache(self, timeout: float = 0) -> None:
        """Empties the prefix cache. Raises ValueError if requests are still running after `timeout` seconds."""
        self._wait(lambda manager: manager.admin.flush_cache(timeout))

    def pause_generation(self, mode: Literal["abort", "retract", "in_place"] = "abort") -> None:
        request = checked({"mode": mode}, PauseRequest)
        self._wait(lambda manager: manager.admin.pause(request.mode))

    def continue_generation(self) -> None:
        self._wait(lambda manager: manager.admin.resume())

    def update_weights_from_disk(self, model_path: str | PathLike[str], **fields: Any) -> Outcome:
        """This and the other weight calls take the fields of their routes, and return (success, message)."""
        refuse_unknown("update_weights_from_disk", fields, DiskUpdate.__struct_fields__)
        return self._attempt(ServerAdmin.update_from_disk, fields | {"model_path": model_path})

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str = DEFAULT_GROUP,
        backend: str = "nccl",
    ) -> Outcome:
        values = master_address, master_port, rank_offset, world_size, group_name, backend
        return self._attempt(ServerAdmin.join_group, dict(zip(InitGroupRequest.__struct_fields__, values, strict=True)))

    def destroy_weights_update_group(self, group_name: str = DEFAULT_GROUP) -> Outcome:
        return self._attempt(ServerAdmin.leave_group, {"group_name": group_name})

    def update_weights_from_distributed(
        self,
        names: Iterable[str],
        dtypes: Iterable[object],
        shapes: Iterable[Iterable[int]],
        group_name: str = DEFAULT_GROUP,
        **fields: Any,
    ) -> Outcome:
        """A dtype may be torch's own, or its name."""
        try:
            refuse_unknown("update_weights_from_distributed", fields, GroupUpdate.__struct_fields__)
            tensors = {
                "names": list(names),
                "dtypes": [str(dtype).removeprefix("torch.") for dtype in dtypes],
                "shapes": list(map(list, shapes)),
            }
            body = as_json(tensors | {"group_name": group_name} | fields)
        except Exception:
            self._wait(lambda manager: manager.admin.close_groups())
            raise
        return self._attempt(ServerAdmin.update_from_group, body)

    def begin_weight_update(self, abort_all_requests: bool = False) -> Outcome:
        return self._attempt(ServerAdmin.begin_update, {"abort_all_requests": abort_all_requests})

    def end_weight_update(self) -> Outcome:
        return self._attempt(ServerAdmin.end_update, {})

    def update_weight_version(self, new_version: str, abort_all_requests: bool = True) -> Outcome:
        fields = {"new_version": new_version, "abort_all_requests": abort_all_requests}
        return self._attempt(ServerAdmin.change_version, fields)

    def get_weight_version(self) -> str:
        return str(self.get_server_info()["weight_version"])

    def start_profile(self, **fields: Any) -> None:
        """Takes the fields of /start_profile."""
        refuse_unknown("start_profile", fields, ProfileRequest.__struct_fields__)
        self._wait(lambda manager: manager.admin.start_profile(as_json(fields)))

    def stop_profile(self) -> None:
        self._wait(lambda manager: manager.admin.stop_profile({}))

    def get_server_info(self) -> Json:
        return self._wait(TokenizerManager.server_info)

    def shutdown(self) -> None:
        """Ends the scheduler and fails open calls. It also happens at exit, and when the engine is collected."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _answer(self, call: Call) -> Any:
        if call.stream:
            return self._events(self._wait(lambda manager: _Stream.open(manager, call, self._thread)))
        return self._wait(lambda manager: _whole(manager, call))

    async def _async_answer(self, call: Call) -> Any:
        if call.stream:
            stream = self._thread.call(lambda manager: _Stream.open(manager, call, self._thread))
            return self._async_events(await asyncio.wrap_future(stream))
        return await asyncio.wrap_future(self._thread.call(lambda manager: _whole(manager, call)))

    def _attempt(self, method: Callable[[ServerAdmin, Json], Awaitable[str]], fields: Json) -> Outcome:
        body = as_json(fields)
        try:
            return True, self._wait(lambda manager: method(manager.admin, body))
        except RequestError as error:
            return False, str(error)

    def _wait(self, function: Callable[[TokenizerManager], Awaitable[T]]) -> T:
        future = self._thread.call(function)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, nobody wants the rest

    def _events(self, stream: "_Stream") -> Generator[Json]:
        with closing(stream):
            while events := self._wait(stream.read):
                yield from events

    async def _async_events(self, stream: "_Stream") -> AsyncGenerator[Json]:
        with closing(stream):
            while events := await asyncio.wrap_future(self._thread.call(stream.read)):
                for event in events:
                    yield event


class _Stream:
    """A streamed request. It also closes when collected, since an iterator that was never started runs no clean-up."""

    def __init__(self, events: AsyncIterator[list[Json]], generation: Generation, thread: EngineThread) -> None:
        self._events = events
        self._finalizer = weakref.finalize(self, thread.post, generation.close)

    @classmethod
    async def open(cls, manager: TokenizerManager, call: Call, thread: EngineThread) -> Self:
        generation = await call.submit(manager)
        return cls(call.events(manager, generation), generation, thread)

    async def read(self, _: TokenizerManager) -> list[Json]:
        return await anext(self._events, [])

    def close(self) -> None:
        self._finalizer()


async def _whole(manager: TokenizerManager, call: Call) -> Json | list[Json]:
    with await call.submit(manager) as generation:
        return await call.whole(manager, generation)

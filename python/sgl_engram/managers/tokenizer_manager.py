"""The front's half of a request's life: check, tokenize, send, collect, detokenize, stop."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

import msgspec

from sgl_engram import __version__
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.managers.front.booking import Booking
from sgl_engram.managers.front.chat_planner import ChatPlanner
from sgl_engram.managers.front.chat_request import Chat
from sgl_engram.managers.front.control import ControlCalls
from sgl_engram.managers.front.errors import ApiError, RequestError, ServerError
from sgl_engram.managers.front.generation import Generation
from sgl_engram.managers.front.metrics import Metrics
from sgl_engram.managers.front.planner import Plan, Planner
from sgl_engram.managers.front.replies import GenerateReplies
from sgl_engram.managers.front.requests import Prompt, SamplingOptions
from sgl_engram.managers.front.sample import Ending, Sample
from sgl_engram.managers.front.tokenizer import Tokenizer
from sgl_engram.protocol.messages import (
    Cancel,
    Command,
    Continue,
    ControlReply,
    Describe,
    FlushCache,
    Generate,
    Load,
    Output,
    Pause,
    Ready,
    Refuse,
    Room,
    ToScheduler,
)

T = TypeVar("T")

DEFAULT_NEW_TOKENS = 128
SLOW_LANE_THREADS = 8
FLUSH_RETRY_SECONDS = 0.05
ABORTED = Ending("abort", message="The request was aborted.")
PROBE = Prompt("health", input_ids=[0], sampling_params=SamplingOptions(max_new_tokens=1, sampling_seed=0))


class TokenizerManager:
    """Use it from one event loop. Whoever reads the channel passes on what comes, and calls `close` at the end."""

    def __init__(
        self,
        args: ServerArgs,
        config: ModelConfig,
        tokenizer: Tokenizer | None,
        ready: Ready,
        send: Callable[[ToScheduler], None],
    ) -> None:
        self.args = args
        self.config = config
        self.tokenizer = tokenizer
        self.planner = Planner(args, config, tokenizer, ready.max_total_tokens)
        self.chat_planner = ChatPlanner(self.planner)
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # its result is the reason
        self.draining = False  # whether its server takes no more requests
        self.metrics = Metrics(args, ready) if args.enable_metrics else None
        self.ready = ready
        self._send = send
        self._controls = ControlCalls(send)
        # Images and grammars can take seconds, so they have threads of their own, and no plain prompt waits for them.
        self._slow_lane = ThreadPoolExecutor(SLOW_LANE_THREADS, "sgl-engram-slow")
        self._ids = itertools.count()
        self._live: dict[int, tuple[Sample, Generation]] = {}  # what the scheduler is working on
        self._preparing: dict[int, list[str]] = {}  # for each request not yet sent, the rid prefixes aborted meanwhile

    @property
    def idle(self) -> bool:
        return not self._live and not self._preparing

    @contextlib.contextmanager
    def booking(self, fields: Mapping[str, Any]) -> Iterator[Booking]:
        """Read and submit a request within this. If it never gets to the scheduler, its other half is told why."""
        booking = Booking(fields, self.args.disaggregation_mode)
        try:
            yield booking
        except BaseException as error:
            if booking.rooms and not booking.taken and not self.closed.done():
                status = error.status if isinstance(error, ApiError) else 500 if isinstance(error, Exception) else None
                self._send(Refuse(booking.rooms, str(error) if isinstance(error, ApiError) else repr(error), status))
            raise

    async def submit(
        self, prompts: Sequence[Prompt], default_new_tokens: int = DEFAULT_NEW_TOKENS, booking: Booking | None = None
    ) -> Generation:
        """Sends all the prompts or, if any is refused, none. Use the result in a `with` block."""
        counts = [prompt.sampling_params.n for prompt in prompts]
        is_slow = any(prompt.image_data or prompt.sampling_params.is_constrained for prompt in prompts)
        return await self._submit(lambda: self.planner.plan(prompts, default_new_tokens), counts, is_slow, booking)

    async def submit_chat(self, chat: Chat, booking: Booking | None = None) -> Generation:
        """Like `submit`. Read the result with a `ChatStream`."""
        options = chat.prompt.sampling_params
        is_slow = chat.conversation.has_images or options.is_constrained or not chat.rules.are_free
        return await self._submit(lambda: [self.chat_planner.plan(chat)], [options.n], is_slow, booking)

    async def count_tokens(self, chat: Chat) -> int:
        return await self._off_loop(lambda: self.chat_planner.count_tokens(chat), chat.conversation.has_images)

    def replies(self, generation: Generation, batched: bool) -> GenerateReplies:
        return GenerateReplies(generation, batched, self.tokenizer, self.args.weight_version)

    async def abort(self, rid_prefix: str) -> None:
        """Ends the samples whose rid starts so. Their readers keep what they have."""
        for aborted in self._preparing.values():
            aborted.append(rid_prefix)
        ids = [key for key, (sample, _) in self._live.items() if sample.rid.startswith(rid_prefix)]
        for key in ids:
            sample, generation = self._live[key]
            sample.end(ABORTED)
            generation.notify(sample)
        self._drop(ids)

    async def flush_cache(self, timeout: float = 0) -> None:
        """Empties the prefix cache, waiting up to `timeout` seconds for running requests to end."""
        deadline = time.monotonic() + timeout
        while refusal := (await self._command(FlushCache())).error:
            if not time.monotonic() < deadline:
                raise RequestError(refusal)
            await asyncio.sleep(FLUSH_RETRY_SECONDS)

    async def pause(self, mode: Literal["abort", "retract", "in_place"]) -> None:
        if mode == "abort":
            await self.abort("")
        await self._command(Pause(mode))

    async def resume(self) -> None:
        await self._command(Continue())

    async def load(self) -> Load:
        return (await self._command(Describe())).load

    async def group_loads(self) -> list[Load]:
        """One for each data-parallel group."""
        reply = await self._command(Describe())
        return reply.group_loads or [reply.load]

    async def prove_generation(self) -> None:
        """Generates a token, unless that would only wait behind other requests or a pause."""
        load = await self.load()
        if not (load.paused or load.num_running_reqs or load.num_waiting_reqs):
            with await self.submit([PROBE]) as generation:
                await generation.succeeded()

    def model_info(self) -> dict[str, Any]:
        return {
            "model_path": self.args.model_path,
            "tokenizer_path": self.args.tokenizer_path or self.args.model_path,
            "served_model_name": self.args.model_name,
            "is_generation": True,
            "weight_version": self.args.weight_version,
            "model_type": self.config.model_type,
            "architectures": list(self.config.architectures),
            "has_image_understanding": self.config.vision is not None,
        }

    async def server_info(self) -> dict[str, Any]:
        load = await self.load()
        state = msgspec.structs.asdict(load)
        if load.num_verifies:
            state["avg_spec_accept_length"] = load.num_verified_tokens / load.num_verifies
        return self.args.public() | {
            "tokenizer_path": self.args.tokenizer_path or self.args.model_path,
            "served_model_name": self.args.model_name,
            "skip_tokenizer_init": self.tokenizer is None,
            "context_length": self.config.context_len,
            "device": self.ready.device,
            "max_running_requests": self.ready.max_running_requests,
            "max_total_num_tokens": self.ready.max_total_tokens,
            "chosen_kernels": dict(self.ready.kernels),
            "version": __version__,
            "internal_states": [state],
        }

    def on_outputs(self, outputs: Iterable[Output]) -> None:
        cut_short = []
        for output in outputs:
            if (live := self._live.get(output.id)) is None:
                continue  # it was on its way when we cancelled
            sample, generation = live
            before = sample.completion_tokens
            sample.absorb(output)
            if self.metrics and output.token_ids:
                self.metrics.count_tokens(sample, before)
            if output.token_ids or sample.ending:
                generation.notify(sample)
            if sample.ending:
                self._retire(output.id)
                if not output.finish:
                    cut_short.append(output.id)
        if cut_short:
            self._send(Cancel(cut_short))

    def on_control_reply(self, reply: ControlReply) -> None:
        self._controls.answer(reply)

    def close(self, reason: str) -> None:
        """Fails all open and later calls. The first reason given stands."""
        if self.closed.done():
            return
        self.closed.set_result(reason)
        self._controls.fail(reason)
        for _, generation in self._live.values():
            generation.fail(ServerError(reason))
        self._live.clear()

    async def _submit(
        self, plan: Callable[[], list[Plan]], counts: list[int], is_slow: bool, booking: Booking | None
    ) -> Generation:
        """`counts` has the number of samples of each prompt."""
        rooms, samples = booking.seat(counts) if booking else [], sum(counts)
        self._check_room(samples)
        ticket = next(self._ids)
        aborted = self._preparing[ticket] = []
        try:
            plans = await self._off_loop(plan, is_slow)
        finally:
            del self._preparing[ticket]
        self._check_room(samples)
        if booking:
            booking.taken = True
        return self._start(plans, iter(rooms), tuple(aborted))

    async def _off_loop(self, work: Callable[[], T], is_slow: bool) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._slow_lane if is_slow else None, work)

    def _check_open(self) -> None:
        if self.closed.done():
            raise ServerError(self.closed.result())

    def _check_room(self, samples: int) -> None:
        self._check_open()
        limit = self.args.max_queued_requests
        if samples > limit:
            raise RequestError(f"The request has {samples} samples, but --max-queued-requests is {limit}.")
        if len(self._live) + samples > limit:
            raise ServerError(f"The queue is full: {len(self._live)} of {limit} samples are unfinished. Try later.")

    async def _command(self, command: Command) -> ControlReply:
        self._check_open()
        return await self._controls.call(command)

    def _start(self, plans: Sequence[Plan], rooms: Iterator[Room], aborted: tuple[str, ...]) -> Generation:
        samples: list[Sample] = []
        messages: list[Generate] = []
        for plan in plans:
            n, rid = plan.prompt.sampling_params.n, plan.prompt.rid
            shown = plan.without_results() if self.args.disaggregation_mode == "prefill" else plan
            for draw in range(n):
                samples.append(Sample(shown, f"{rid}_{draw}" if n > 1 else rid, len(samples), self.tokenizer))
                messages.append(plan.message(next(self._ids), draw, next(rooms, None)))
        ids = [message.id for message in messages]
        generation = Generation(samples, drop=lambda: self._drop(ids))
        for sample, message in zip(samples, messages):
            if sample.rid.startswith(aborted):
                sample.end(ABORTED)
                generation.notify(sample)
                if message.room:
                    self._send(Refuse([message.room], ABORTED.message, None))
            else:
                self._live[message.id] = sample, generation
                self._send(message)
        return generation

    def _drop(self, ids: Iterable[int]) -> None:
        if live := [key for key in ids if key in self._live]:
            for key in live:
                self._retire(key)
            self._send(Cancel(live))

    def _retire(self, key: int) -> None:
        sample, _ = self._live.pop(key)
        if self.metrics:
            self.metrics.count_ending(sample)

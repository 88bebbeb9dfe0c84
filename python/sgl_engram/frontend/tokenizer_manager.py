"""The front's half of a request's life: check, tokenize, send, collect, detokenize, stop."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from sgl_engram import __version__
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.admin.server_admin import ServerAdmin
from sgl_engram.frontend.bootstrap import BootstrapInfo
from sgl_engram.frontend.chat_processor import ChatProcessor
from sgl_engram.frontend.chat_request import ChatRequest
from sgl_engram.frontend.control import ControlCalls
from sgl_engram.frontend.errors import ApiError, RequestError, ServerError
from sgl_engram.frontend.generation import Generation
from sgl_engram.frontend.input_processor import InputProcessor, PreparedPrompt
from sgl_engram.frontend.live_samples import LiveSamples
from sgl_engram.frontend.metrics import Metrics
from sgl_engram.frontend.pace import Pace
from sgl_engram.frontend.replies import GenerateReplies
from sgl_engram.frontend.requests import Prompt, SamplingOptions
from sgl_engram.frontend.response_store import ResponseStore
from sgl_engram.frontend.sample import Sample
from sgl_engram.frontend.thread_pools import ThreadPools
from sgl_engram.frontend.tokenizer import Tokenizer
from sgl_engram.protocol.messages import (
    BootstrapRoom,
    ControlReply,
    Generate,
    Heartbeat,
    Load,
    Output,
    Ready,
    RejectRooms,
    SetWeightVersion,
    ToScheduler,
)

T = TypeVar("T")

DEFAULT_NEW_TOKENS = 128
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
        self.inputs = InputProcessor(args, config, tokenizer, ready.max_total_tokens)
        self.chat_processor = ChatProcessor(self.inputs, config.context_len)
        self.responses = ResponseStore(args)
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # its result is the reason
        self.draining = False  # whether its server takes no more requests
        self.metrics = Metrics(args, ready) if args.enable_metrics else None
        self.ready = ready
        self._send = send
        self._controls = ControlCalls(send)
        self._live = LiveSamples(send, SetWeightVersion(args.weight_version, 0), self.metrics, args.stream_interval)
        self.admin = ServerAdmin(args, self._controls, self._live, self._abort)
        self.threads = ThreadPools()
        self._ids = itertools.count()
        self._preparing: dict[int, list[str]] = {}  # for each request not yet sent, the rid prefixes aborted meanwhile
        self._reserved: dict[int, int] = {}  # and its number of samples

    @property
    def idle(self) -> bool:
        return not self._live and not self._preparing

    @property
    def weight_version(self) -> str:
        return self._live.weights.version

    @contextlib.contextmanager
    def bootstrap(self, fields: Mapping[str, Any]) -> Iterator[BootstrapInfo]:
        """Read and submit a request within this. If it never gets to the scheduler, its other half is told why."""
        bootstrap = BootstrapInfo(fields, self.args.disaggregation_mode)
        try:
            yield bootstrap
        except BaseException as error:
            if bootstrap.rooms and not bootstrap.taken and not self.closed.done():
                status = error.status if isinstance(error, ApiError) else 500 if isinstance(error, Exception) else None
                self._send(
                    RejectRooms(bootstrap.rooms, str(error) if isinstance(error, ApiError) else repr(error), status)
                )
            raise

    async def submit(
        self,
        prompts: Sequence[Prompt],
        default_new_tokens: int = DEFAULT_NEW_TOKENS,
        bootstrap: BootstrapInfo | None = None,
    ) -> Generation:
        """Sends all the prompts or, if any is refused, none. Use the result in a `with` block."""
        counts = [prompt.sampling_params.n for prompt in prompts]

        async def prepare() -> list[PreparedPrompt]:
            grammars: list[str | None] = [None] * len(prompts)
            if any(prompt.sampling_params.is_constrained for prompt in prompts):
                grammars = await self.threads.compile(lambda: self.inputs.compile_grammars(prompts))
            return await self.threads.tokenize(
                lambda: self.inputs.prepare(prompts, grammars, default_new_tokens),
                characters=sum(len(prompt.text or "") for prompt in prompts),
                has_images=any(prompt.image_data for prompt in prompts),
            )

        return await self._submit(prepare, counts, bootstrap)

    async def submit_chat(self, chat: ChatRequest, bootstrap: BootstrapInfo | None = None) -> Generation:
        """Like `submit`. Read the result with a `ChatStream`."""

        async def prepare() -> list[PreparedPrompt]:
            chats = self.chat_processor
            grammar = await self.threads.compile(lambda: chats.compile_grammar(chat)) if chat.has_grammar else None
            return [await self.tokenize_chat(lambda: chats.prepare(chat, grammar), chat)]

        return await self._submit(prepare, [chat.prompt.sampling_params.n], bootstrap)

    async def count_tokens(self, chat: ChatRequest) -> int:
        return await self.tokenize_chat(lambda: self.chat_processor.count_tokens(chat), chat)

    async def tokenize_chat(self, work: Callable[[], T], chat: ChatRequest) -> T:
        return await self.threads.tokenize(work, chat.conversation.characters, chat.conversation.has_images)

    def replies(self, generation: Generation, batched: bool) -> GenerateReplies:
        return GenerateReplies(generation, batched, self.tokenizer)

    async def load(self) -> Load:
        return self._with_held((await self._controls.describe()).load)

    async def group_loads(self) -> list[Load]:
        """One for each data-parallel group. Samples that are held back have none yet, and count for the first."""
        reply = await self._controls.describe()
        first, *others = reply.group_loads or [reply.load]
        return [self._with_held(first), *others]

    async def prove_generation(self) -> None:
        """Generates a token, unless that would only wait behind other requests, a pause or an update."""
        load = await self.load()
        occupied = load.paused or load.num_running_reqs or load.num_waiting_reqs
        if not (occupied or self._live.holding or self._controls.in_maintenance):
            with await self.submit([PROBE]) as generation:
                await generation.succeeded()

    def model_info(self) -> dict[str, Any]:
        return {
            "model_path": self.admin.model_path,
            "tokenizer_path": self.args.tokenizer_path or self.args.model_path,
            "served_model_name": self.args.model_name,
            "is_generation": True,
            "weight_version": self.weight_version,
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
            "model_path": self.admin.model_path,
            "weight_version": self.weight_version,
            "tokenizer_path": self.args.tokenizer_path or self.args.model_path,
            "served_model_name": self.args.model_name,
            "skip_tokenizer_init": self.tokenizer is None,
            "context_length": self.config.context_len,
            "page_size": self.config.page_size,
            "round_wo_a_input": self.config.round_wo_a_input,
            "device": self.ready.device,
            "max_running_requests": self.ready.max_running_requests,
            "max_total_num_tokens": self.ready.max_total_tokens,
            "chosen_kernels": dict(self.ready.kernels),
            # Trainers compare these with what they would have launched.
            "dp_size": 1,  # whole replicas. The router's --dp-aware multiplies it by attn_dp_size
            "enable_dp_attention": self.args.attn_dp_size > 1,
            "pp_size": 1,
            "gpu_id_step": 1,
            "enable_memory_saver": False,
            "version": __version__,
            "internal_states": [state],
        }

    def on_outputs(self, outputs: Iterable[Output]) -> None:
        self._live.absorb(outputs)

    def on_control_reply(self, reply: ControlReply) -> None:
        self._controls.answer(reply)

    def on_heartbeat(self, heartbeat: Heartbeat) -> None:
        self._controls.hear(heartbeat)

    def close(self, reason: str) -> None:
        """Fails all open and later calls. The first reason given stands."""
        if self.closed.done():
            return
        self.closed.set_result(reason)
        self._controls.fail(reason)
        self._live.fail(reason)

    async def _submit(
        self, prepare: Callable[[], Awaitable[list[PreparedPrompt]]], counts: list[int], bootstrap: BootstrapInfo | None
    ) -> Generation:
        """`counts` has the number of samples of each prompt."""
        rooms, count = bootstrap.per_sample(counts) if bootstrap else [], sum(counts)
        self._check_room(count)
        ticket = next(self._ids)
        aborted = self._preparing[ticket] = []
        self._reserved[ticket] = count
        try:
            samples, messages = await self._samples_of(await prepare(), iter(rooms))
        finally:
            del self._preparing[ticket], self._reserved[ticket]
        self._check_open()
        if bootstrap:
            bootstrap.taken = True
        ids = [message.id for message in messages]
        generation = Generation(samples, drop=lambda: self._live.drop(ids))
        self._live.start(messages, generation, tuple(aborted))
        return generation

    def _with_held(self, load: Load) -> Load:
        return msgspec.structs.replace(load, num_waiting_reqs=load.num_waiting_reqs + self._live.held)

    def _check_open(self) -> None:
        if reason := self.closed.result() if self.closed.done() else self.admin.refusal:
            raise ServerError(reason)

    def _check_room(self, samples: int) -> None:
        """No earlier request counts for more samples than this one has, so a large batch cannot shut out small ones.

        That overfills the queue, but at most twice. The square keeps a few batches from using up that margin too.
        """
        self._check_open()
        limit, reserved = self.args.max_queued_requests, self._reserved.values()
        if samples > limit:
            raise RequestError(f"The request has {samples} samples, but --max-queued-requests is {limit}.")
        unfinished = len(self._live) + sum(reserved)
        if unfinished + samples > limit:
            excess = self._live.excess_over(samples) + sum(max(count - samples, 0) for count in reserved)
            if unfinished - excess + samples > limit or unfinished + samples**2 > 2 * limit:
                raise ServerError(f"The queue is full: {unfinished} of {limit} samples are unfinished. Try later.")

    async def _samples_of(
        self, batch: Sequence[PreparedPrompt], rooms: Iterator[BootstrapRoom]
    ) -> tuple[list[Sample], list[Generate]]:
        samples, messages, pace = list[Sample](), list[Generate](), Pace()
        for prepared in batch:
            n, rid = prepared.prompt.sampling_params.n, prepared.prompt.rid
            shown = prepared.without_results() if self.args.disaggregation_mode == "prefill" else prepared
            for draw in range(n):
                messages.append(prepared.message(next(self._ids), draw, len(samples), next(rooms, None)))
                samples.append(Sample(shown, f"{rid}_{draw}" if n > 1 else rid, len(samples), self.tokenizer))
                await pace.give_way()
        return samples, messages

    def _abort(self, rid_prefix: str) -> None:
        for aborted in self._preparing.values():
            aborted.append(rid_prefix)
        self._live.abort(rid_prefix)

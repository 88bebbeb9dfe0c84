"""The scheduler: a state machine over integers that stays one step ahead of the device."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from sgl_engram.batch.req import Req
from sgl_engram.batch.schedule_batch import ScheduleBatch, Span, SpanResult
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.configs.state import Cone
from sgl_engram.grammar.guide import Guide
from sgl_engram.mem_cache.kv_cache_manager import KVCacheManager
from sgl_engram.model_executor.runner import Pending
from sgl_engram.protocol import messages
from sgl_engram.protocol.messages import Command, Load, Output, Outputs, Prefilled, ToFront, ToScheduler
from sgl_engram.scheduler.batcher import Batcher
from sgl_engram.scheduler.prefill_budget import StepLimits
from sgl_engram.scheduler.prefill_planner import PrefillPlanner
from sgl_engram.scheduler.results import NOT_FINITE, absorb, final_output, settle
from sgl_engram.scheduler.step_counters import count_step
from sgl_engram.scheduler.waiting_queue import rank
from sgl_engram.speculative.policy import VerifyPolicy


class Scheduler:
    def __init__(
        self,
        args: ServerArgs,
        cone: Cone,
        limits: StepLimits,
        kv_cache: KVCacheManager,
        verify_policy: VerifyPolicy | None,
        send: Callable[[ToFront], None],
        runner_totals: Callable[[], dict[str, int]] = dict,
    ) -> None:
        self._kv_cache, self._send, self._cone, self._runner_totals = kv_cache, send, cone, runner_totals
        self._overlap, self._decode_interval = not args.disable_overlap_schedule, args.prefill_decode_interval or 0
        self._mixed = args.enable_mixed_chunk or args.prefill_decode_interval is None
        self._planner = planner = PrefillPlanner(cone, args.decoder_replay, kv_cache, send)
        self._batcher = Batcher(kv_cache, planner, limits, longest_prefix_first=args.schedule_policy == "lpm")
        self._slow_prefills = limits.copies_experts
        self._verify_policy = verify_policy
        self._reqs: dict[int, Req] = {}
        self._arrivals = itertools.count()
        self._in_flight: Pending | None = None
        self._decodes_owed = 0
        self._paused = False
        self._totals: Counter[str] = Counter()  # by the name that `Load` gives each

    @property
    def busy(self) -> bool:
        return self._in_flight is not None or self._kv_cache.copying or (bool(self._reqs) and not self._paused)

    def handle(self, message: ToScheduler, guide: Guide | None = None) -> None:
        match message:
            case messages.Generate():
                req = self._reqs[message.id] = Req(message, next(self._arrivals), guide)
                self._batcher.add(req)
            case messages.Cancel():
                for known in filter(None, map(self._reqs.get, message.ids)):
                    self._drop(known)
            case messages.Control():
                error = self._run_command(message.command)
                self._send(messages.ControlReply(message.id, self.load(), error))

    def begin_step(self) -> None:
        """Take in what has happened beside the steps. This goes on while generation is paused."""
        self._planner.begin_step()

    def rest(self) -> None:
        """With no step to launch or collect, wait a moment for a copy rather than take the GIL from its thread."""
        if self._in_flight is None:
            self._kv_cache.wait_for_copies()

    def admit_prefilled(self) -> list[tuple[Span, Prefilled]]:
        """Give memory to requests that another server has prefilled. The caller fills it, then calls `take`."""
        return [] if self._paused else self._batcher.admit_prefilled()

    def next_batch(self, streaming: bool) -> ScheduleBatch:
        """`streaming` keeps the step short even if it has no decode: a stream may sit it out, or be another group's."""
        if self._paused:
            return ScheduleBatch()
        if self._slow_prefills and (self._batcher.waiting or self._batcher.chunked_reqs):
            self.collect()  # or its tokens would wait until the prompt has been queued
        batch = self._next_mixed(streaming) if self._mixed else self._next_unmixed()
        if batch:
            count_step(self._totals, batch, self._cone)
        return batch

    def advance(self, launched: Pending | None) -> None:
        """Collect the step in flight. The one just launched takes its place."""
        self.collect()
        self._in_flight = launched
        if not self._overlap:
            self.collect()
        if not self._batcher.running:
            self._kv_cache.check_idle()

    def load(self) -> Load:
        kv_cache = self._kv_cache
        return Load(
            num_running_reqs=len(self._batcher.running),
            num_waiting_reqs=len(self._batcher.waiting),
            num_used_tokens=(kv_cache.sizes.pages - kv_cache.available_pages) * kv_cache.page_size,
            num_cached_tokens=kv_cache.device.evictable * kv_cache.page_size,
            num_stored_windows=len(kv_cache.device.windows),
            num_host_tokens=(kv_cache.host.capacity - len(kv_cache.host.free)) * kv_cache.page_size,
            num_host_hit_tokens=kv_cache.host_hit_tokens,
            host_capacity_tokens=kv_cache.host.capacity * kv_cache.page_size,
            paused=self._paused,
            **self._totals,
            **self._runner_totals(),
        )

    def collect(self) -> None:
        """Wait for the step in flight, if there is one, and take in its results."""
        pending, self._in_flight = self._in_flight, None
        if pending is None:
            return
        results = pending.wait()
        if self._verify_policy:
            self._verify_policy.observe_copies(pending.spans, results)
        self.take(pending.spans, results)

    def take(self, spans: list[Span], all_results: list[SpanResult]) -> None:
        """Advance the spans' requests, and send their output. A request may have ended while its step was in flight."""
        results = [pair for pair in zip(spans, all_results, strict=True) if pair[0].req.run is pair[0].run]
        drafts = [(span.req, result.drafted, len(result.tokens) - 1) for span, result in results if result.drafted]
        if drafts and self._verify_policy:
            self._verify_policy.observe(drafts)
            self._totals.update(num_verifies=len(drafts), num_verified_tokens=sum(1 + right for *_, right in drafts))
        if outputs := [output for span, result in results if (output := self._take_one(span, result))]:
            self._send(Outputs(outputs))
            self._totals["num_generated_tokens"] += sum(len(output.token_ids) for output in outputs)

    def _next_mixed(self, streaming: bool) -> ScheduleBatch:
        """Decodes take their pages first, so that a newcomer never pushes out a running request."""
        batch = self._next_decodes()
        if batch and self._decodes_owed:
            self._decodes_owed -= 1
            return batch
        prefills = self._batcher.next_prefills(batch.decode_rows if batch or streaming else None)
        self._decodes_owed = self._decode_interval if prefills else 0
        return replace(batch, prefills=prefills)

    def _next_unmixed(self) -> ScheduleBatch:
        """Whole chunks come first, but running streams get their decode steps between two of them."""
        if self._decodes_owed and (batch := self._next_decodes()):
            self._decodes_owed -= 1
            return batch
        batch = ScheduleBatch(prefills=self._batcher.next_prefills(decode_rows=None))
        self._decodes_owed = self._decode_interval if batch else 0
        return batch or self._next_decodes()

    def _next_decodes(self) -> ScheduleBatch:
        batcher, policy = self._batcher, self._verify_policy
        if policy and (drafts := policy.drafts(batcher.decodable())) and batcher.decode_fits(policy.block + 1):
            spans = batcher.next_decodes(policy.block + 1)
            return ScheduleBatch(spans, drafts=min(drafts, sum(span.end - span.start - 1 for span in spans)))
        if not batcher.decode_fits(1):
            self.collect()  # it may free pages, and a request cannot be retracted with rows in flight
            while not batcher.decode_fits(1) and not self._kv_cache.copying:  # a copy is about to unlock pages
                self._retract(max(batcher.running, key=rank))  # so the first in rank always advances
        return ScheduleBatch(batcher.next_decodes(1))

    def _take_one(self, span: Span, result: SpanResult) -> Output | None:
        if not result.finite:
            self._drop(span.req, keep=False)
            self._kv_cache.invalidate(span.run.allocation)  # the fault may lie in pages that it found cached
            return final_output(span.req, (span.req.guide and span.req.guide.failure) or NOT_FINITE)
        span, result = settle(span, result)
        output = absorb(span, result, self._kv_cache.routing)
        self._batcher.confirm(span)
        if output and output.finish:
            self._drop(span.req)
        return output

    def _drop(self, req: Req, keep: bool = True) -> None:
        del self._reqs[req.id]
        self._batcher.release(req, keep)

    def _retract(self, req: Req) -> None:
        self._batcher.retract(req)
        self._totals["num_retractions"] += 1

    def _run_command(self, command: Command) -> str | None:
        """Returns why the command failed, if it did."""
        match command:
            case messages.FlushCache():
                if running := len(self._batcher.running):
                    return f"The cache cannot be flushed while {running} requests are running."
                self._kv_cache.flush()
            case messages.Pause():
                self._pause(command)
            case messages.Continue():
                self._paused = False
            case messages.SetWeightVersion(weight_epoch=weight_epoch):
                self._batcher.enter_epoch(weight_epoch)
        return None

    def _pause(self, command: messages.Pause) -> None:
        self.collect()
        self._paused = True
        if command.mode == "retract":
            for req in list(self._batcher.running):
                self._retract(req)
        elif command.mode == "abort" and (reqs := list(self._reqs.values())):
            self._send(Outputs([final_output(req, messages.PAUSED) for req in reqs]))
            for req in reqs:
                self._drop(req)

"""The samples that have been accepted and have not ended."""

import asyncio
from collections.abc import Callable, Iterable, Iterator

from sgl_engram.frontend.errors import ServerError
from sgl_engram.frontend.generation import Generation
from sgl_engram.frontend.metrics import Metrics
from sgl_engram.frontend.request_log import log_failure
from sgl_engram.frontend.sample import Ending, Sample
from sgl_engram.protocol.messages import Cancel, Generate, Output, RejectRooms, SetWeightVersion, ToScheduler

ABORTED = Ending("abort", message="The request was aborted.")

_MESSAGES_AT_ONCE, _BYTES_AT_ONCE = 128, 4 << 20
_TURN_SECONDS = 0.016  # slower than the scheduler reads, so that no backlog forms in the channel


class LiveSamples:
    """Sends each to the scheduler, unless they are being held back, and passes on what comes of it."""

    def __init__(
        self, send: Callable[[ToScheduler], None], weights: SetWeightVersion, metrics: Metrics | None, interval: int = 1
    ) -> None:
        """A reader is woken for a sample's first token, every `interval` tokens, and at its end."""
        self._interval = interval
        self.weights = weights
        self.holding = False  # whether new samples wait here until `release`
        self._send, self._metrics = send, metrics
        self._live: dict[int, tuple[Sample, Generation]] = {}
        self._held: dict[int, Generate] = {}
        self._batches: dict[Generation, int] = {}  # the live samples of each request that has several

    def __len__(self) -> int:
        return len(self._live)

    @property
    def held(self) -> int:
        return len(self._held)

    @property
    def sent(self) -> int:
        """How many the scheduler is working on."""
        return len(self._live) - self.held

    def excess_over(self, samples: int) -> int:
        """How many belong to requests beyond the first `samples` of each."""
        return sum(max(count - samples, 0) for count in self._batches.values())

    def start(self, messages: list[Generate], generation: Generation, aborted: tuple[str, ...]) -> None:
        """Takes a message for each of the generation's samples. `aborted` has prefixes of rids."""
        if len(messages) > 1:
            self._batches[generation] = len(messages)
        for message, sample in zip(messages, generation.samples, strict=True):
            sample.weight_version = self.weights.version
            self._live[message.id], self._held[message.id] = (sample, generation), message
        ids = [message.id for message in messages]
        if aborted:
            self._end([key for key in ids if self._live[key][0].rid.startswith(aborted)], ABORTED)
        self._dispatch_in_turns(iter(ids))

    def release(self, refusal: str | None) -> None:
        """Sends the samples that were held back or, if there is a `refusal`, fails them with it."""
        self.holding = False
        if refusal:
            self._end(list(self._held), Ending("error", message=refusal, status=503))
        self._dispatch_in_turns(iter(list(self._held)))

    def abort(self, rid_prefix: str) -> None:
        self._end([key for key, (sample, _) in self._live.items() if sample.rid.startswith(rid_prefix)], ABORTED)

    def abort_sent(self) -> None:
        self._end([key for key in self._live if key not in self._held], ABORTED)

    def drop(self, ids: Iterable[int], why: Ending = ABORTED) -> None:
        cancelled, retired = [], []
        for key in filter(self._live.__contains__, ids):
            retired.append(self._retire(key))
            if (unsent := self._held.pop(key, None)) is None:
                cancelled.append(key)
            elif unsent.room:
                self._send(RejectRooms([unsent.room], why.message, why.status))
        for start in range(0, len(cancelled), _MESSAGES_AT_ONCE):  # so that the scheduler can spread them over steps
            self._send(Cancel(cancelled[start : start + _MESSAGES_AT_ONCE]))
        self._report(retired)

    def absorb(self, outputs: Iterable[Output]) -> None:
        stopped_here = []
        for output in outputs:
            if (live := self._live.get(output.id)) is None:
                continue  # it was in flight when the sample was cancelled
            sample, generation = live
            before, sample.weight_version = sample.completion_tokens, self.weights.version
            sample.absorb(output)
            if self._metrics and output.token_ids:
                self._metrics.count_tokens(sample, before)
            if sample.ending or (before - 1) // self._interval != (sample.completion_tokens - 1) // self._interval:
                generation.notify(sample)
            if sample.ending:
                self._report([self._retire(output.id)])
                if not output.finish:
                    stopped_here.append(output.id)
        if stopped_here:
            self._send(Cancel(stopped_here))

    def fail(self, reason: str) -> None:
        """The scheduler is gone."""
        for sample, generation in self._live.values():
            log_failure(sample.http_id, sample.rid, 503, reason)
            generation.fail(ServerError(reason))
        self._live.clear()
        self._held.clear()
        self._batches.clear()

    def _dispatch_in_turns(self, ids: Iterator[int]) -> None:
        """A large batch is sent in turns, so other requests go out between its samples."""
        work = 0.0
        while not self.holding and (key := next(ids, None)) is not None:
            if message := self._held.pop(key, None):
                self._send(message)
                size = len(message.input_ids.data) + sum(len(image.pixels) for image in message.images)
                work += 1 / _MESSAGES_AT_ONCE + size / _BYTES_AT_ONCE
            if work >= 1:
                asyncio.get_running_loop().call_later(_TURN_SECONDS, self._dispatch_in_turns, ids)
                return

    def _end(self, ids: list[int], ending: Ending) -> None:
        for key in ids:
            sample, generation = self._live[key]
            sample.end(ending)
            generation.notify(sample)
        self.drop(ids, ending)

    def _retire(self, key: int) -> Sample:
        sample, generation = self._live.pop(key)
        if left := self._batches.pop(generation, 1) - 1:
            self._batches[generation] = left
        return sample

    def _report(self, retired: list[Sample]) -> None:
        """In the log and the metrics, over many turns of the event loop if there are many."""
        for sample in retired[-_MESSAGES_AT_ONCE:]:
            sample.log_ending()
            if self._metrics:
                self._metrics.count_ending(sample)
        del retired[-_MESSAGES_AT_ONCE:]
        if retired:
            asyncio.get_running_loop().call_soon(self._report, retired)

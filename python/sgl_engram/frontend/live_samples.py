"""The samples that have been accepted and have not ended."""

from collections.abc import Callable, Iterable

from sgl_engram.frontend.errors import ServerError
from sgl_engram.frontend.generation import Generation
from sgl_engram.frontend.metrics import Metrics
from sgl_engram.frontend.request_log import log_failure
from sgl_engram.frontend.sample import Ending, Sample
from sgl_engram.protocol.messages import Cancel, Generate, Output, RejectRooms, SetWeightVersion, ToScheduler

ABORTED = Ending("abort", message="The request was aborted.")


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

    def __len__(self) -> int:
        return len(self._live)

    @property
    def held(self) -> int:
        return len(self._held)

    @property
    def sent(self) -> int:
        """How many the scheduler is working on."""
        return len(self._live) - self.held

    def start(self, message: Generate, sample: Sample, generation: Generation, is_aborted: bool) -> None:
        sample.weight_version = self.weights.version
        self._live[message.id], self._held[message.id] = (sample, generation), message
        if is_aborted:
            self._end([message.id], ABORTED)
        elif not self.holding:
            self._dispatch(message.id)

    def release(self, refusal: str | None) -> None:
        """Sends the samples that were held back or, if there is a `refusal`, fails them with it."""
        self.holding = False
        if refusal:
            self._end(list(self._held), Ending("error", message=refusal, status=503))
        for key in list(self._held):
            self._dispatch(key)

    def abort(self, rid_prefix: str) -> None:
        self._end([key for key, (sample, _) in self._live.items() if sample.rid.startswith(rid_prefix)], ABORTED)

    def abort_sent(self) -> None:
        self._end([key for key in self._live if key not in self._held], ABORTED)

    def drop(self, ids: Iterable[int], why: Ending = ABORTED) -> None:
        cancelled = []
        for key in filter(self._live.__contains__, ids):
            self._retire(key)
            if (unsent := self._held.pop(key, None)) is None:
                cancelled.append(key)
            elif unsent.room:
                self._send(RejectRooms([unsent.room], why.message, why.status))
        if cancelled:
            self._send(Cancel(cancelled))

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
                self._retire(output.id)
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

    def _dispatch(self, key: int) -> None:
        self._send(self._held.pop(key))

    def _end(self, ids: list[int], ending: Ending) -> None:
        for key in ids:
            sample, generation = self._live[key]
            sample.end(ending)
            generation.notify(sample)
        self.drop(ids, ending)

    def _retire(self, key: int) -> None:
        sample, _ = self._live.pop(key)
        sample.log_ending()
        if self._metrics:
            self._metrics.count_ending(sample)

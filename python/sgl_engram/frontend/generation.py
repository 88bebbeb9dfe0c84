"""A request in progress, as its reader sees it."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Self, TypeVar

from sgl_engram.frontend.errors import ApiError, RequestError, ServerError
from sgl_engram.frontend.sample import Sample
from sgl_engram.frontend.thread_pools import in_thread

T = TypeVar("T")

# Each is a few milliseconds of formatting.
_SAMPLES_AT_ONCE, _ENTRIES_ON_THE_LOOP = 256, 4096


class Generation:
    """Iterating gives the samples that have news, until all have ended. Leaving its `with` block drops the rest.

    News is not queued: it piles up in each sample until read, so a slow reader gets fewer and larger deltas, and costs
    no more memory than one who waits for the whole reply.
    """

    def __init__(self, samples: list[Sample], drop: Callable[[], None]) -> None:
        self.samples = samples
        self._drop = drop
        self._unfinished = len(samples)
        self._changed: dict[int, Sample] = {}
        self._has_backlog = False
        self._failure: ApiError | None = None
        self._news = asyncio.Event()

    def notify(self, sample: Sample) -> None:
        """Call after each change to a sample, the last time being when it has ended."""
        self._changed[sample.index] = sample
        self._unfinished -= sample.ending is not None
        self._news.set()

    def fail(self, failure: ApiError) -> None:
        self._failure = failure
        self._news.set()

    def close(self) -> None:
        """The reader wants no more."""
        if self._unfinished:
            self._drop()

    async def finished(self) -> list[Sample]:
        async for _ in self:
            pass
        return self.samples

    async def succeeded(self) -> list[Sample]:
        """As `finished`, but raises as soon as any sample fails."""
        async for samples in self:
            for sample in samples:
                raise_if_failed(sample)
        return self.samples

    async def written(self, write: Callable[[], T]) -> T:
        """The result of `write`, which formats the ended samples. That leaves the loop if it may take long."""
        prompts = (sample.prepared for sample in self.samples)
        entries = sum(len(prepared.input_ids) + prepared.logprob_entries + 64 for prepared in prompts)
        entries += sum(sample.completion_tokens for sample in self.samples)
        return await in_thread(write) if entries > _ENTRIES_ON_THE_LOOP else write()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Sample]:
        """Read all of these before the next `await`: a sample that changes meanwhile is given again."""
        if self._has_backlog:
            await asyncio.sleep(0)
        while not self._changed:
            if self._failure:
                raise self._failure
            if not self._unfinished:
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        changed = [self._changed.pop(index) for index in list(itertools.islice(self._changed, _SAMPLES_AT_ONCE))]
        self._has_backlog = bool(self._changed)
        return changed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def raise_if_failed(sample: Sample) -> None:
    if sample.ending and sample.ending.status:
        kind = RequestError if sample.ending.status < 500 else ServerError
        raise kind(sample.ending.message, sample.ending.status)

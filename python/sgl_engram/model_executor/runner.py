"""What a scheduler needs of whatever runs its steps."""

from collections.abc import Callable
from typing import Protocol

from sgl_engram.batch.schedule_batch import ScheduleBatch, Span, SpanResult
from sgl_engram.model_executor.ngram_embedding_manager import NgramEmbeddingManager


class Pending(Protocol):
    @property
    def spans(self) -> list[Span]: ...

    def wait(self) -> list[SpanResult]: ...


class Runner(Protocol):
    @property
    def ngram(self) -> NgramEmbeddingManager: ...

    def launch(self, batch: ScheduleBatch, catch_up: Callable[[], None]) -> Pending:
        """Queue a step, calling `catch_up` first if it needs the last one's tokens. Steps run in order."""

    def idle(self) -> None:
        """Called in place of `launch` when there is nothing to run."""

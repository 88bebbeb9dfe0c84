"""What the event loop needs of whatever runs its steps."""

from typing import Any, Protocol

from sgl_engram.batch.schedule_batch import ScheduleBatch, Span, SpanResult, StepShape


class Pending(Protocol):
    @property
    def spans(self) -> list[Span]: ...

    def wait(self) -> list[SpanResult]: ...


class Runner(Protocol):
    """Both calls only queue work, and steps run in order."""

    def forward(self, batch: ScheduleBatch, shape: StepShape) -> Any: ...

    def sample(self, output: Any) -> Pending: ...

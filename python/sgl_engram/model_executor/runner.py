"""What the event loop needs of whatever runs its steps."""

from typing import Any, Protocol

from sgl_engram.batch.schedule_batch import ScheduleBatch, Span, SpanResult, StepShape


class Pending(Protocol):
    @property
    def spans(self) -> list[Span]: ...

    def wait_until_nearly_done(self) -> None:
        """Returns while the device still has enough work for the host to queue another step behind it."""

    def wait(self) -> list[SpanResult]: ...


class Runner(Protocol):
    """Both calls only queue work, and steps run in order."""

    def forward(self, batch: ScheduleBatch, shape: StepShape) -> Any: ...

    def sample(self, output: Any) -> Pending: ...

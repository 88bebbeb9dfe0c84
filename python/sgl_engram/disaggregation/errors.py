"""Why a hand-off ends early."""

from sgl_engram.disaggregation.frames import Status

_MAX_MESSAGE_LENGTH = 2048


class HandoffError(Exception):
    """Its message and status are meant for the client."""

    def __init__(self, message: str, status: Status = 502) -> None:
        super().__init__(message[:_MAX_MESSAGE_LENGTH])
        self.status: Status = status

    @classmethod
    def from_peer(cls, message: str, status: Status) -> "HandoffError":
        return cls(f"the other server says: {message}", status)

    @classmethod
    def differing(cls, name: str, prefill: str | None, decode: str | None) -> "HandoffError":
        return cls(f"the servers differ in {name}: prefill has {prefill!r} and decode {decode!r}")


ABORTED = HandoffError("the request was aborted", None)

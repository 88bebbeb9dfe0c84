"""A string in a reply that is too long to build at once."""

from base64 import b64encode
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

_CHARACTERS = 1 << 15
_BASE64_BYTES = 3 << 16  # a multiple of three, so that only the last part is padded


@dataclass(frozen=True)
class LongText:
    """The HTTP routes encode it part by part."""

    parts: Callable[[], Iterable[str | bytes]]  # bytes are ASCII that needs no escapes

    @classmethod
    def if_long(cls, text: str) -> "str | LongText":
        starts = range(0, len(text), _CHARACTERS)
        return cls(lambda: (text[start : start + _CHARACTERS] for start in starts)) if len(starts) > 1 else text

    @classmethod
    def base64(cls, data: memoryview) -> "LongText":
        starts = range(0, len(data), _BASE64_BYTES)
        return cls(lambda: (b64encode(data[start : start + _BASE64_BYTES]) for start in starts))

    def __str__(self) -> str:
        return "".join(part if isinstance(part, str) else part.decode() for part in self.parts())


def with_plain_texts(reply: Any) -> Any:
    """For callers in Python: the reply with each `LongText` as a `str`."""
    if isinstance(reply, dict):
        return {name: with_plain_texts(value) for name, value in reply.items()}
    if isinstance(reply, list) and reply and isinstance(reply[0], dict):
        return list(map(with_plain_texts, reply))
    return str(reply) if isinstance(reply, LongText) else reply

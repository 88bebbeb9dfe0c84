"""A chat's reply as one stream of updates, which each protocol only has to format."""

import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal

from sgl_engram.chat.conversation import Reasoning, ReplyPart, ToolCall
from sgl_engram.frontend.generation import Generation, raise_if_failed
from sgl_engram.frontend.sample import Delta, Sample

FinishReason = Literal["stop", "tool_calls", "length", "abort"]


@dataclass(frozen=True)
class ChatUpdate:
    """One sample's new output. Reasoning comes before text, text before calls, and each call whole."""

    sample: Sample
    delta: Delta
    parts: list[ReplyPart]
    is_first: bool
    finish: FinishReason | None


class ChatStream:
    """Reads one generation, by either method. A sample that fails raises its error."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._calls: dict[int, int] = {}  # sample index -> calls so far

    async def updates(self) -> AsyncIterator[list[ChatUpdate]]:
        async for samples in self._generation:
            yield list(map(self._read, samples))

    async def whole(self) -> list[ChatUpdate]:
        """One update for each sample."""
        return list(map(self._read, await self._generation.succeeded()))

    def _read(self, sample: Sample) -> ChatUpdate:
        raise_if_failed(sample)
        delta, is_first = sample.read(), sample.index not in self._calls
        parts = _joined(delta.pieces)
        calls = self._calls.get(sample.index, 0) + sum(isinstance(part, ToolCall) for part in parts)
        self._calls[sample.index] = calls
        reason = sample.ending.reason if sample.ending else None
        assert reason != "error"
        return ChatUpdate(sample, delta, parts, is_first, "tool_calls" if reason == "stop" and calls else reason)


def _joined(pieces: list[ReplyPart]) -> list[ReplyPart]:
    parts: list[ReplyPart] = []
    for kind, run in itertools.groupby(pieces, type):
        if kind is ToolCall:
            parts += run
        else:
            text = "".join(piece.text if isinstance(piece, Reasoning) else str(piece) for piece in run)
            parts.append(Reasoning(text) if kind is Reasoning else text)
    return parts

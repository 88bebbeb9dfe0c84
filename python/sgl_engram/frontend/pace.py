"""Long work on the event loop, done in turns so that other streams keep flowing."""

import asyncio
import time

TURN_SECONDS = 0.001


class Pace:
    def __init__(self) -> None:
        self._due = time.monotonic() + TURN_SECONDS

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    async def give_way(self) -> None:
        """Lets other tasks run if this turn is over."""
        if self.is_due:
            await asyncio.sleep(0)
            self._due = time.monotonic() + TURN_SECONDS

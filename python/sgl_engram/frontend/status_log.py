"""A line in the log now and then, while the server works."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from sgl_engram.frontend.errors import ServerError
from sgl_engram.protocol.messages import Load

logger = logging.getLogger(__name__)

LOOK_SECONDS = 1.0


async def log_status(describe: Callable[[], Awaitable[Load]], interval: int, capacity: int) -> None:
    """Runs until it is cancelled. Lines are at least `interval` steps apart, and their rates leave out idle time."""
    logged = seen = Load(0, 0, 0, 0, 0, paused=False)
    seconds, looked = 0.0, time.monotonic()
    while interval > 0 and logger.isEnabledFor(logging.INFO):
        await asyncio.sleep(LOOK_SECONDS)
        with contextlib.suppress(ServerError):  # supervision reports that
            load, now = await describe(), time.monotonic()
            if load.num_steps > seen.num_steps or (load.num_running_reqs and not load.paused):
                seconds += now - looked
            seen, looked = load, now
            if load.num_steps - logged.num_steps >= interval:
                logger.info("%s", status_line(logged, load, seconds, capacity))
                logged, seconds = load, 0.0


def status_line(before: Load, now: Load, seconds: float, capacity: int) -> str:
    def gained(name: str) -> int:
        return int(getattr(now, name) - getattr(before, name))

    parts = [
        f"running {now.num_running_reqs}",
        f"waiting {now.num_waiting_reqs}",
        f"KV {now.num_used_tokens / capacity:.0%} used and {now.num_cached_tokens / capacity:.0%} cached",
        f"prefill {gained('num_prefilled_tokens') / seconds:.0f} tok/s",
        f"decode {gained('num_generated_tokens') / seconds:.0f} tok/s",
    ]
    if verifies := gained("num_verifies"):
        parts.append(f"accept length {gained('num_verified_tokens') / verifies:.2f}")
    if needed := gained("num_expert_hits") + gained("num_expert_misses"):
        moved = f"experts {gained('num_expert_hits') / needed:.1%} hit"
        moved += f" with {gained('expert_host_bytes') / seconds / 1e9:.2f} GB/s from the host"
        disk = gained("expert_disk_bytes")
        parts.append(moved + (f" and {disk / seconds / 1e9:.2f} GB/s from disk" if disk else ""))
    events = {
        "retractions": gained("num_retractions"),
        "hand-offs": gained("num_finished_handoffs"),
        "failed hand-offs": gained("num_failed_handoffs"),
    }
    return "Status: " + ", ".join([*parts, *(f"{name} {count}" for name, count in events.items() if count)])

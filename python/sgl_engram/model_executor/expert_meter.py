"""What the cache of experts has done, for the status line, the metrics and the choice of drafts."""

from collections.abc import Callable

from sgl_engram.layers.expert_cache.cache import ExpertCache, ExpertCounts

_LOAD_FIELDS = ("num_expert_hits", "num_expert_misses", "expert_host_bytes", "expert_disk_bytes")  # of `ExpertCounts`
_NOTHING = ExpertCounts(0, 0, 0, 0)


class ExpertMeter:
    """The device keeps the counts, and they come back with each step's results, so that nothing waits for them."""

    def __init__(self, cache: ExpertCache | None = None) -> None:
        self._cache = cache
        self.restart()

    def restart(self) -> None:
        """Leave out the work that has been queued so far, such as the warm-up."""
        self._first, self._counts = self._cache.counts() if self._cache else None, _NOTHING

    def fetch(self) -> Callable[[], None]:
        """Call the function returned once the work queued so far is done."""
        if not (self._cache and (first := self._first)):
            return lambda: None
        latest = self._cache.counts()

        def arrived() -> None:
            self._counts = ExpertCounts(*(now - then for now, then in zip(latest(), first(), strict=True)))

        return arrived

    def totals(self) -> dict[str, int]:
        """By the name that `Load` gives each."""
        return dict(zip(_LOAD_FIELDS, self._counts, strict=True))

    def copy_microseconds(self) -> int:
        """At the plan's rates and not by a clock, so that ranks with the same misses get the same figure."""
        if not self._cache:
            return 0
        rates, counts = self._cache.placement, self._counts
        seconds = (counts.host_bytes + counts.disk_bytes) / rates.link_rate + counts.disk_bytes / rates.disk_rate
        return round(1e6 * seconds)

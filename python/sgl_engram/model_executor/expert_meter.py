"""What the cache of experts has done, for the status line and the metrics."""

from collections.abc import Callable

from sgl_engram.layers.expert_cache.cache import ExpertCache

_LOAD_FIELDS = ("num_expert_hits", "num_expert_misses", "expert_host_bytes", "expert_disk_bytes")  # of `ExpertCounts`


class ExpertMeter:
    """The device keeps the counts, and they come back with each step's results, so that nothing waits for them."""

    def __init__(self, cache: ExpertCache | None = None) -> None:
        self._cache = cache
        self.restart()

    def restart(self) -> None:
        """Leave out the work that has been queued so far, such as the warm-up."""
        self._first = self._latest = self._cache.counts() if self._cache else None

    def fetch(self) -> Callable[[], None]:
        """Call the function returned once the work queued so far is done."""
        counts = self._cache.counts() if self._cache else None

        def arrived() -> None:
            self._latest = counts

        return arrived

    def totals(self) -> dict[str, int]:
        """By the name that `Load` gives each."""
        if not (self._first and self._latest) or self._latest is self._first:
            return {}
        return {name: now - then for name, now, then in zip(_LOAD_FIELDS, self._latest(), self._first(), strict=True)}

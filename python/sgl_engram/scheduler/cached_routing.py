"""Reporting the routed experts of a long cache hit over several steps."""

from collections.abc import Callable

from sgl_engram.batch.req import Req
from sgl_engram.mem_cache.kv_cache_manager import KVCacheManager
from sgl_engram.protocol.messages import Output, Outputs, ToFront

MAX_CACHED_ROWS = 8192  # in one step. That is 8 MB for V4.1-Flash, and all streams wait while it is copied


class CachedRouting:
    """A hit's routing goes with the request's first output if the step has room for it, and otherwise ahead of it."""

    def __init__(self, kv_cache: KVCacheManager, send: Callable[[ToFront], None]) -> None:
        self._kv_cache, self._send = kv_cache, send
        self._room = MAX_CACHED_ROWS

    def begin_step(self) -> None:
        self._room = MAX_CACHED_ROWS

    def delays(self, req: Req, spare_pages: int) -> bool:
        """Whether `req`, which is otherwise about to be admitted, has more than this step can report."""
        kv_cache, start, size = self._kv_cache, req.route_from, self._kv_cache.page_size
        if start is None or kv_cache.routing is None or not kv_cache.fits(req.cache_key, spare_pages):
            return False
        first, skipped = divmod(start, size)
        pages = kv_cache.cached_pages(req.cache_key, first, (start + self._room) // size + 1)
        cached = max(kv_cache.routing.complete_pages(pages) * size - skipped, 0)
        rows = min(cached, self._room)
        self._room -= rows
        if 0 < rows < cached:
            self._send(Outputs([Output(req.id, routing=kv_cache.routing.read(pages, skipped, skipped + rows))]))
            req.route_from = start + rows
        return rows < cached

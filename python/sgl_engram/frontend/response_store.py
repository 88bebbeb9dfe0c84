"""The responses of /v1/responses that later requests may refer to."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

from cachetools import TTLCache

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.frontend.errors import RequestError

ENTRY_OVERHEAD_BYTES = 512


class _Entry(NamedTuple):
    data: bytes  # a response or an item, as JSON
    history: tuple[bytes, ...] = ()  # of a response: its input and output items, as JSON
    item_ids: tuple[str, ...] = ()  # of a response's output

    @property
    def size(self) -> int:
        return ENTRY_OVERHEAD_BYTES + len(self.data) + sum(map(len, self.history)) + 64 * len(self.history)


class ResponseStore:
    """Forgets what has been unused for too long, and when full what was used longest ago. Thread-safe.

    An item is an entry of its own, so it outlives its much larger response for as long as a client refers to it.
    Knowing an id is what grants access, so ids must be unguessable.
    """

    def __init__(self, args: ServerArgs) -> None:
        # A router sends each request to a prefill and a decode server, and only one of them would have the id.
        self.capacity = args.response_store_mb * 2**20 if args.disaggregation_mode == "null" else 0
        self._entries: TTLCache[tuple[str, str], _Entry] = TTLCache(
            self.capacity, args.response_store_ttl, getsizeof=lambda entry: entry.size
        )
        self._lock = threading.Lock()

    def put(self, response_id: str, response: bytes, history: tuple[bytes, ...], items: Mapping[str, bytes]) -> None:
        entries = {("item", item_id): _Entry(item) for item_id, item in items.items()}
        entries["response", response_id] = _Entry(response, history, tuple(items))
        with self._lock:
            self._entries.update({key: entry for key, entry in entries.items() if entry.size <= self.capacity})

    def response(self, response_id: str) -> bytes:
        return self._use("response", response_id).data

    def history(self, response_id: str) -> tuple[bytes, ...]:
        return self._use("response", response_id).history

    def item(self, item_id: str) -> bytes:
        return self._use("item", item_id).data

    def delete(self, response_id: str) -> None:
        item_ids = self._use("response", response_id).item_ids
        with self._lock:
            for key in (("response", response_id), *(("item", item_id) for item_id in item_ids)):
                self._entries.pop(key, None)

    def _use(self, kind: str, key: str) -> _Entry:
        with self._lock:
            if entry := self._entries.get((kind, key)):
                self._entries[kind, key] = entry  # starts its time to live again
                return entry
        cause = "It has expired or been deleted, or was never stored here" if self.capacity else "None are stored here"
        raise RequestError(f"No {kind} has the id {key[:100]!r}. {cause}. Send the whole conversation instead.", 404)

"""Putting a history into the order that DeepSeek's converters demand: a turn's calls, then one result for each.

Real histories stray from it. An agent slips a notice between a call and its result, a turn is interrupted, or a model
numbers its calls from 0 in every turn.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from msgspec import Struct

from sgl_engram.frontend.chat_request import orphan_result
from sgl_engram.frontend.replies import Json

SLICE_ENTRIES = 2048  # a converter parses this many in some milliseconds, during which it holds the GIL


class Entry(Struct, gc=False):
    """An input item of Responses, or a content block of Messages."""

    kind: Literal["assistant", "call", "result", "result_note", "other"]  # a note belongs to the result before it
    body: Json
    id_field: str = "call_id"  # of a call or a result: where `body` has the call's id
    message: int = 0  # of a block: the index of its message


def in_rounds(entries: Iterable[Entry], no_result: Callable[[str], Entry]) -> list[Entry]:
    """Also makes the ids of calls unique, keeping their sort order. `no_result` answers a call that has no result."""
    ordered: list[Entry] = []
    calls: list[Entry] = []
    results: list[Entry] = []
    delayed: list[Entry] = []  # user and system entries that came while calls were open
    open_ids: defaultdict[str, deque[str]] = defaultdict(deque)

    def end_round() -> None:
        ordered.extend([*calls, *results, *(no_result(key) for keys in open_ids.values() for key in keys), *delayed])
        for pending in (calls, results, delayed, open_ids):
            pending.clear()

    for index, entry in enumerate(entries):
        if entry.kind == "result":
            if not open_ids.get(key := entry.body[entry.id_field]):
                raise orphan_result(key)
            entry.body[entry.id_field] = open_ids[key].popleft()
            results.append(entry)
            if not open_ids[key]:
                del open_ids[key]
            if not open_ids:
                end_round()
        elif entry.kind == "call":
            if delayed:
                end_round()
            key = entry.body[entry.id_field]
            entry.body[entry.id_field] = f"{key}\0{index:07}"
            open_ids[key].append(entry.body[entry.id_field])
            calls.append(entry)
        elif entry.kind == "assistant":
            if results or delayed:
                end_round()
            ordered.append(entry)
        elif entry.kind == "result_note" and results:
            results.append(entry)
        else:
            (delayed if calls else ordered).append(entry)
    end_round()
    return ordered


def slices(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Cuts a long history only where an assistant's turn begins, so that each slice converts on its own."""
    start = 0
    for index in range(SLICE_ENTRIES, len(entries)):
        begins_turn = entries[index].kind in ("assistant", "call") and entries[index - 1].kind not in (
            "assistant",
            "call",
        )
        if begins_turn and index - start >= SLICE_ENTRIES:
            yield entries[start:index]
            start = index
    yield entries[start:]

"""Parsing a request's body. A parser keeps the GIL, so a large body is parsed in slices, on a thread."""

import bisect
import codecs
import itertools
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.thread_pools import in_thread, is_bulky
from sgl_engram.protocol.token_ids import TokenIds

# Each of these takes two bytes to send and some hundred to hold. They are freed, and searched for garbage, all at once.
MAX_CONTAINERS = 2**19
MAX_STRINGS = 2**21
MAX_VALUES = 2**22  # besides the ids of prompts
MAX_KEYS = 2**19  # of one object
MAX_STRING_BYTES = 2**25  # in memory, where every character is as wide as the widest. Some calls copy it whole

SLICE_BYTES = 2**17
BULKY_BYTES, BULKY_ITEMS = 2**20, 2**10  # of a body, and of a field such as a batch or a conversation
_PROMPT_FIELDS = ("input_ids", "prompt")
_MAX_DEPTH = 1024  # the parser's
_LONGEST_ESCAPE = len(r"\ud83e\udd9c")

Container = list[Any] | dict[str, Any]


async def read_fields(body: bytearray) -> dict[str, Any]:
    """The body's JSON object. No body counts as an empty object. In a large one, prompts' ids become `TokenIds`.

    It sets `is_bulky` for the rest of the request.
    """
    is_bulky.set(len(body) > BULKY_BYTES)
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    if len(body) > SLICE_BYTES and not _is_mostly_text(body):
        fields = await in_thread(_SlicedParser(body).parse)
    else:
        fields = _loads(body, 0) if body.strip() else {}
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    is_bulky.set(is_bulky.get() or any(map(_has_many_items, fields.values())))
    return fields


def _has_many_items(value: Any) -> bool:
    return isinstance(value, list) and len(value) > BULKY_ITEMS and not isinstance(value[0], int)


def _is_mostly_text(body: bytearray) -> bool:
    """Such as an agent's conversation, which parses whole in a millisecond or two. Slicing takes eight times that."""
    return len(body) <= 8 * SLICE_BYTES and sum(map(body.count, b"[{,")) <= SLICE_BYTES // 4


class _SlicedParser:
    """Cuts the text at commas, and parses each slice with the brackets added that it lacks.

    A random marker stands first in each container that a slice continues, and last in each that it leaves open. One
    also stands in for each long string.
    """

    def __init__(self, body: bytearray) -> None:
        self._body, self._marker = body, secrets.token_hex(16)
        self._long_strings: list[tuple[int, int]] = []  # the places of their quotes
        self._values = 0
        self._open: list[Container] = []  # at the last cut, outermost first
        self._cut_containers: list[Container] = []

    def parse(self) -> Any:
        try:
            fields = self._parse_slices()
            for name in _PROMPT_FIELDS if isinstance(fields, dict) else ():
                if isinstance(prompts := fields.get(name), list) and prompts:
                    is_batch = isinstance(prompts[0], list)
                    fields[name] = list(map(self._packed, prompts)) if is_batch else self._packed(prompts)
            if self._values > MAX_VALUES:
                raise _over_limit(f"{MAX_VALUES} values besides prompts' ids")
            return self._with_long_strings(fields) if self._long_strings else fields
        except RequestError:
            for container in reversed(self._cut_containers):
                _empty(container)
            raise

    def _parse_slices(self) -> Any:
        start, opened, whole = 0, b"", None
        marker = b'"%b"' % self._marker.encode()
        first_item = {ord("["): b"[%b," % marker, ord("{"): b"{%b:0," % marker}
        last_item = {ord("["): b",%b]" % marker, ord("{"): b',"%b.":0}' % self._marker.encode()}
        for end, left_open in [*self._cuts(), (len(self._body), b"")]:
            # In an object, a child that is continued needs a key.
            keys = [b'"%b:":' % self._marker.encode() if kind == ord("{") else b"" for kind in opened[:-1]] + [b""]
            before = b"".join(first_item[kind] + key for kind, key in zip(opened, keys))
            text = before + self._text(start, end) + b"".join(last_item[kind] for kind in reversed(left_open))
            part = _loads(text, start - len(before)) if opened or text.strip() else {}
            self._merge(part, len(opened), len(left_open))
            start, opened, whole = end + 1, left_open, part if whole is None else whole
        return whole

    def _cuts(self) -> Iterator[tuple[int, bytes]]:
        """The last comma of each slice, and the brackets that are open there."""
        stack, containers = bytearray(), 0
        for start, outside in self._outside_strings():
            commas = np.flatnonzero(outside == ord(","))
            brackets = np.flatnonzero(np.isin(outside, tuple(b"[]{}")))
            self._values += len(commas)
            cut = commas[-1] if len(commas) else len(outside)
            for before_cut, places in ((True, brackets[brackets < cut]), (False, brackets[brackets > cut])):
                for kind in outside[places].tobytes():
                    if kind in b"]}":
                        del stack[-1:]
                    else:
                        stack.append(kind)
                        containers += 1
                if len(stack) > _MAX_DEPTH:
                    raise RequestError(f"The body is not valid JSON: its depth exceeds the limit of {_MAX_DEPTH}.")
                if before_cut and len(commas) and stack:
                    yield start + int(cut), bytes(stack)
            if containers > MAX_CONTAINERS:
                raise _over_limit(f"{MAX_CONTAINERS} arrays and objects")

    def _outside_strings(self) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Each slice's start, and its bytes with zeros for its strings. Notes the long strings."""
        start = quotes = 0
        open_quote: list[int] = []
        while start < len(self._body):
            text = self._body[start : start + SLICE_BYTES].replace(b"\\\\", b"..").replace(b'\\"', b"..")
            if text.endswith(b"\\"):  # it takes the byte that it escapes along
                text += b"."
            letters = np.frombuffer(text, np.uint8)
            is_quote = letters == ord('"')
            inside = np.logical_xor.accumulate(is_quote) ^ bool(open_quote)
            places = open_quote + (np.flatnonzero(is_quote) + start).tolist()
            if open_quote and len(places) > 1 and places[1] - places[0] > SLICE_BYTES:
                self._long_strings.append((places[0], places[1]))
            if (quotes := quotes + len(places) - len(open_quote)) > 2 * MAX_STRINGS:
                raise _over_limit(f"{MAX_STRINGS} strings")
            open_quote = places[-1:] if len(places) % 2 else []
            yield start, np.where(inside, np.uint8(0), letters)
            start += len(text)
        if open_quote:
            raise RequestError(f"The body is not valid JSON: the string at byte {open_quote[0]} does not end.")

    def _text(self, start: int, end: int) -> bytes:
        parts: list[bytes | bytearray] = []
        for index in range(*(bisect.bisect(self._long_strings, (place, 0)) for place in (start, end))):
            first, last = self._long_strings[index]
            parts += self._body[start : first + 1], b"%b=%d" % (self._marker.encode(), index)
            start = last
        return b"".join([*parts, self._body[start:end]])

    def _merge(self, part: Any, continued: int, left_open: int) -> None:
        """Adds a slice's values to the containers that it continues, and takes out the markers."""
        tails = [part][:left_open]
        while len(tails) < left_open:
            children = tails[-1].values() if isinstance(tails[-1], dict) else tails[-1]
            tails.append(next(filter(self._is_left_open, reversed(children))))
        for tail in tails:
            del tail[-1 if isinstance(tail, list) else f"{self._marker}."]
        merged = {}
        for depth, container in enumerate(self._open, 1):
            head, merged[id(part)] = part, container
            if isinstance(container, list):
                part = head[1] if depth < continued else None
                container += head[1 + (depth < continued) :]
            else:
                del head[self._marker]
                part = head.pop(f"{self._marker}:", None)
                container |= head
                if len(container) > MAX_KEYS:
                    raise _over_limit(f"{MAX_KEYS} keys in one object")
        self._cut_containers += [tail for tail in tails if id(tail) not in merged]
        self._open = [merged.get(id(tail), tail) for tail in tails]

    def _is_left_open(self, value: Any) -> bool:
        return (
            value[-1:] == [self._marker]
            if isinstance(value, list)
            else isinstance(value, dict) and f"{self._marker}." in value
        )

    def _packed(self, ids: Any) -> Any:
        """Anything but a list of int32 is left for the route to read or refuse."""
        if not isinstance(ids, list) or not ids:
            return ids
        slices = (ids[start : start + SLICE_BYTES] for start in range(0, len(ids), SLICE_BYTES))
        if not all(set(map(type, part)) == {int} and min(part) >= -(2**31) and max(part) < 2**31 for part in slices):
            return ids
        packed = TokenIds.of(ids)
        self._values -= len(ids) - 1
        _empty(ids)
        return packed

    def _with_long_strings(self, fields: Any) -> Any:
        strings = {f"{self._marker}={index}": self._string(*span) for index, span in enumerate(self._long_strings)}
        containers: list[Any] = [whole := [fields]]
        for container in containers:
            is_object = isinstance(container, dict)
            for key, value in container.items() if is_object else enumerate(container):
                if isinstance(value, list | dict):
                    containers.append(value)
                elif isinstance(value, str) and value in strings:
                    container[key] = strings[value]
            if is_object and not strings.keys().isdisjoint(container):
                raise _over_limit(f"{SLICE_BYTES} bytes in one key")
        return whole[0]

    def _string(self, first_quote: int, last_quote: int) -> str:
        parts, start = [], first_quote + 1
        while start < last_quote:
            end = min(start + SLICE_BYTES, last_quote)
            for back in itertools.count():  # a slice that ends inside a character or an escape does not parse
                try:
                    parts.append(_loads(b'"' + self._body[start : end - back] + b'"', start - 1))
                    break
                except RequestError:
                    if back == _LONGEST_ESCAPE or end - back == start + 1:
                        raise
            start = end - back
        if sum(map(len, parts)) > (limit := MAX_STRING_BYTES // max(map(_character_bytes, parts))):
            raise _over_limit(f"{limit} characters in one string that has such wide ones")
        return "".join(parts)


def _character_bytes(text: str) -> int:
    return 1 if text.isascii() else 2 if len(text.encode("utf-16-le")) == 2 * len(text) else 4


def _loads(text: bytes | bytearray, offset: int) -> Any:
    """`offset` is where `text` starts in the body."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        try:
            place = offset + len(text.decode()[: error.pos].encode())
        except UnicodeDecodeError as fault:
            raise RequestError(f"The body is not UTF-8: {fault.reason} at byte {offset + fault.start}.") from None
        raise RequestError(f"The body is not valid JSON: {error.msg} at byte {max(place, 0)}.") from None


def _over_limit(limit: str) -> RequestError:
    return RequestError(f"The body has more than the limit of {limit}.", 413)


def _empty(container: Container) -> None:
    """A little at a time, since freeing millions of values in one call would stall every stream."""
    while container:
        if isinstance(container, list):
            del container[-SLICE_BYTES:]
        else:
            container.popitem()

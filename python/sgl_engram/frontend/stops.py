"""Finding stop strings and stop regexes in text that arrives piece by piece."""

import math
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

import regex

from sgl_engram.frontend.errors import RequestError

LOOKBEHIND = 256  # how much released text a regex can still see
MAX_REPEATS = 10_000  # compiling a regex unrolls its counted repeats
# A regex runs on the thread that serves everybody, so it has a budget, which each token tops up.
REGEX_SECONDS = 0.05
REGEX_SECONDS_PER_TOKEN = 0.0002


class Match(NamedTuple):
    """A stop in the text or, if not `complete`, the place where one may have begun."""

    start: int
    end: int
    complete: bool


class StopString:
    def __init__(self, stop: str) -> None:
        self._stop = stop

    def find(self, text: str, start: int) -> Match | None:
        if (at := text.find(self._stop, start)) >= 0:
            return Match(at, at + len(self._stop), True)
        at = max(start, len(text) - len(self._stop))
        while (at := text.find(self._stop[0], at)) >= 0:
            if self._stop.startswith(text[at:]):
                return Match(at, len(text), False)
            at += 1
        return None


class StopRegex:
    """The samples of a request share one, and so share its time."""

    def __init__(self, pattern: str) -> None:
        self._seconds = REGEX_SECONDS
        counts = re.findall(r"\{(\d+)", re.sub(r"\s", "", pattern))
        if math.prod(max(int(count), 1) for count in counts) > MAX_REPEATS:
            raise RequestError(f"The least counts of the repeats in `stop_regex` multiply to over {MAX_REPEATS}.")
        try:
            self._pattern = regex.compile(pattern, cache_pattern=False)
            matches_nothing = self._pattern.search("", timeout=REGEX_SECONDS)
        except Exception as error:  # the compiler reports some bad patterns as KeyError, RecursionError and so on
            raise RequestError(f"`stop_regex` {pattern!r} is not valid: {error}") from None
        if self._pattern.flags & (regex.VERBOSE | regex.REVERSE) or "(?#" in pattern:
            raise RequestError("`stop_regex` may not have comments, or the verbose or reverse flag.")
        if matches_nothing:
            raise RequestError(f"`stop_regex` {pattern!r} matches the empty string, so it would stop at once.")

    def find(self, text: str, start: int) -> Match | None:
        budget, began = min(self._seconds + REGEX_SECONDS_PER_TOKEN, REGEX_SECONDS), time.thread_time()
        try:
            match = self._pattern.search(text, start, partial=True, concurrent=False, timeout=budget)
        finally:
            self._seconds = max(budget - (time.thread_time() - began), 0)
        return Match(match.start(), match.end(), not match.partial) if match else None


Stop = StopString | StopRegex


class StopScanner:
    """Releases text as soon as it cannot be part of a stop, so that nothing released is ever taken back."""

    def __init__(self, stops: Sequence[Stop], keep_stop: bool) -> None:
        self.matched: str | None = None
        self._stops = stops
        self._keep_stop = keep_stop
        self._text = ""
        self._released = 0  # of `_text`

    def feed(self, piece: str) -> str:
        """The text that `piece` releases. Raises TimeoutError if a regex has used up its time."""
        text, start = self._text + piece, self._released
        matches = [match for stop in self._stops if (match := stop.find(text, start))]
        if first := min((match for match in matches if match.complete), default=None):
            self.matched, self._text = text[first.start : first.end], ""
            return text[start : first.end if self._keep_stop else first.start]
        end = min((match.start for match in matches), default=len(text))
        self._released = min(end, LOOKBEHIND)
        self._text = text[end - self._released :]
        return text[start:end]

    def flush(self) -> str:
        """The text that was held back in case a stop followed."""
        held, self._text, self._released = self._text[self._released :], "", 0
        return held

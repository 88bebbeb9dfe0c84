"""A schema's `pattern` as a Lark terminal, for raw text or for text as JSON spells it between its quotes."""

import functools
import itertools
import json
import re
from collections.abc import Callable

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

_TOKEN = re.compile(
    r"\\(?:[pPxu]\{\w+(?:=\w+)?\}|[pP]\w|x\w\w|u\w{4}|.)|\[(?:\[:\w+:\]|\\.|[^\]\\])*\]|\(\?(?:[a-z-]*:|[=!]|P?<\w+>)|.",
    re.DOTALL,
)
_FLAGS = re.compile(r"\(\?[a-z]+\)")
_ANCHORS = {r"\A": "^", r"\z": "$"}
_ESCAPED = '"\\' + "".join(map(chr, range(32)))
_BYTES = LLTokenizer("byte")

Spelling = Callable[[str], str]  # a regular expression -> a terminal


def raw(regex: str) -> str:
    return f"/(?:{regex_to_lark(regex, 'dw')})/"


def in_json(regex: str) -> str:
    """Each character is spelt as Python's `json` does."""
    return raw("".join(map(_token_in_json, _TOKEN.findall(regex))))


def search(pattern: str, spell: Spelling = raw) -> str:
    """A `pattern` matches anywhere in a string, but a terminal matches all of it and takes no anchors or lookaheads."""
    flags = found[0] if (found := _FLAGS.match(pattern)) else ""
    tokens = [_ANCHORS.get(token, token) for token in _TOKEN.findall(pattern, len(flags))]
    return _search(tokens, lambda regex: spell(flags + regex), False, False)


def tester(pattern: str) -> Callable[[str], bool]:
    """In linear time, unlike `re`. A pattern that does not compile matches nothing."""
    start = _matcher(search(pattern) + ' "."')  # a terminal may not be empty

    def is_match(text: str) -> bool:
        matcher, data = start.deep_copy(), list(f"{text}.".encode(errors="replace"))
        return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()

    return is_match


def _matcher(terminal: str) -> LLMatcher:
    return LLMatcher(_BYTES, f"start: WHOLE\nWHOLE: {terminal}", log_level=0)


@functools.lru_cache(1024)
def _token_in_json(token: str) -> str:
    if not token.startswith(("[", "\\", ".", *_ESCAPED)):
        return token
    matched = _matcher(raw(token)).compute_logit_bias()
    if not (escapes := [json.dumps(each)[2:-1] for each in _ESCAPED if matched[ord(each)]]):
        return token
    members = r"[^\n]" if token == "." else token
    return rf'(?:[{members}&&[^"\\\x00-\x1f]]|\\(?:{"|".join(map(re.escape, escapes))}))'


def _search(tokens: list[str], spell: Spelling, at_start: bool, at_end: bool) -> str:
    terminals, anything = [], r"[\s\S]*"
    for items in _alternatives(tokens):
        starts, ends, lookaheads = at_start, at_end, []
        while items and (items[0] == ["^"] or (starts and items[0][0] in ("(?=", "(?!"))):
            opening, *inner = items.pop(0)
            starts = True
            lookaheads += [f"{'~' * (opening == '(?!')}({_search(inner[:-1], spell, True, False)})"] if inner else []
        if items and items[-1] == ["$"]:
            items, ends = items[:-1], True
        if len(items) == 1 and _is_group(items[0]):
            body = _search(items[0][1:-1], spell, starts, ends)
        elif cut := _beside_anchored_group(items):
            before, after = (list(itertools.chain(*side)) for side in (items[:cut], items[cut:]))
            body = f"{_search(before, spell, starts, True)} {_search(after, spell, True, ends)}"
        else:
            middle = "".join(token for item in items for token in item)
            body = spell(f"{'' if starts else anything}(?:{middle}){'' if ends else anything}")
        terminals.append(" & ".join([f"({body})", *lookaheads]))
    return f"({' | '.join(terminals)})"


def _is_group(item: list[str]) -> bool:
    return item[0] in ("(", "(?:") and item[-1] == ")" and item[1] != "?"


def _beside_anchored_group(items: list[list[str]]) -> int | None:
    """Where to cut after a first group such as `(^|,)`, or before a last one such as `(,|$)`."""
    if len(items) < 2:
        return None
    if _is_group(items[0]) and "^" in items[0] and items[1][0] not in "*+?{":
        return 1
    return len(items) - 1 if _is_group(items[-1]) and "$" in items[-1] else None


def _alternatives(tokens: list[str]) -> list[list[list[str]]]:
    """Splits at the outermost `|`. Each alternative is a list of items: one token, or all those of a group."""
    alternatives: list[list[list[str]]] = [[]]
    depth = 0
    for token in tokens:
        if depth:
            alternatives[-1][-1].append(token)
        elif token == "|":
            alternatives.append([])
        else:
            alternatives[-1].append([token])
        depth += token.startswith("(") - (token == ")")
    return alternatives

"""Lark terminals for unquoted strings, which llguidance's `%json` cannot match."""

import collections
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llguidance import regex_to_lark

from sgl_engram.grammar.formats import FORMATS
from sgl_engram.grammar.schema import Branch, Json, SchemaDocument, keyword, literals, types

ANY = "/(?s:.*)/"
MAX_LENGTH = 2**24  # a `maxLength` above this binds no reply, and may overflow llguidance's counter

_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?(?:[:=!]|P?<\w+>)|.", re.DOTALL)

Strings = frozenset[str] | str  # a finite set, or a terminal


class RawStrings:
    """Turns schemas into terminals. `define` names a terminal, so that using it twice does not copy it."""

    def __init__(self, document: SchemaDocument, define: Callable[[str], str]) -> None:
        self._document, self._define = document, define

    def terminal(self, schema: Any) -> str | None:
        """Matches the strings that are valid under `schema`. None if it plainly allows none."""
        strings = self._strings(schema)
        return self._named(strings) if strings else None

    def _strings(self, schema: Any) -> Strings:
        return self._union(map(self._branch, self._document.branches(schema)))

    def _branch(self, branch: Branch) -> Strings:
        if not all("string" in types(part) for part in branch):
            return frozenset()
        rules = [rule for part in branch for rule in self._rules(part) if rule != ANY]
        if not all(rules):
            return frozenset()
        if len(rules) == 1:
            return rules[0]
        return self._define(" & ".join(map(self._named, rules))) if rules else ANY

    def _rules(self, part: Json) -> Iterator[Strings]:
        if (values := literals(part)) is not None:
            self._document.count(len(values))
            yield frozenset(value for value in values if isinstance(value, str))
        shortest, longest = keyword(part, "minLength", int, 0), keyword(part, "maxLength", int, MAX_LENGTH)
        if shortest > longest:
            yield frozenset()
        elif shortest > 0 or longest < MAX_LENGTH:
            yield f"/(?s:.){{{shortest},{longest if longest < MAX_LENGTH else ''}}}/"
        if pattern := keyword(part, "pattern", str, ""):
            yield self._define(_search(_REGEX_TOKEN.findall(pattern)))
        if pattern := FORMATS.get(str(part.get("format"))):
            yield self._define(_regex(pattern))
        if "oneOf" in part:
            yield self._exactly_one(list(filter(None, map(self._strings, keyword(part, "oneOf", list, [])))))
        if "not" in part:
            yield self._complement(self._strings(part["not"]))
        if "if" in part:
            then, otherwise = ({"allOf": [part.get(name, True)]} for name in ("then", "else"))
            yield self._strings({"anyOf": [{"allOf": [part["if"], then]}, {"not": part["if"]} | otherwise]})

    def _exactly_one(self, options: list[Strings]) -> Strings:
        if all(isinstance(option, frozenset) for option in options):
            counts = collections.Counter(text for option in options for text in option)
            return frozenset(text for text, count in counts.items() if count == 1)
        self._document.count(len(options) ** 2)
        names = list(map(self._named, options))
        return self._union(
            self._define(" & ".join([name, *(f"~{other}" for other in names[:at] + names[at + 1 :])]))
            for at, name in enumerate(names)
        )

    def _complement(self, strings: Strings) -> Strings:
        if strings == ANY:
            return frozenset()
        return self._define(f"{ANY} & ~{self._named(strings)}") if strings else ANY

    def _union(self, options: Iterable[Strings]) -> Strings:
        options = list(filter(None, options))
        if ANY in options:
            return ANY
        if all(isinstance(option, frozenset) for option in options):
            return frozenset(text for option in options for text in option)
        return self._define(" | ".join(map(self._named, options)))

    def _named(self, strings: Strings) -> str:
        return strings if isinstance(strings, str) else self._define(" | ".join(map(literal, sorted(strings))))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _regex(pattern: str) -> str:
    return f"/(?:{regex_to_lark(pattern, 'dw')})/"


def _search(tokens: list[str], at_start: bool = False, at_end: bool = False) -> str:
    """A `pattern` matches anywhere in a string, but a terminal matches all of it and takes no anchors or lookaheads."""
    terminals = []
    for items in _alternatives(tokens):
        starts, ends, lookaheads = at_start, at_end, []
        while items and (items[0] == ["^"] or (starts and items[0][0] in ("(?=", "(?!"))):
            opening, *inner = items.pop(0)
            starts = True
            lookaheads += [f"{'~' * (opening == '(?!')}({_search(inner[:-1], True)})"] if inner else []
        if items and items[-1] == ["$"]:
            items, ends = items[:-1], True
        if len(items) == 1 and items[0][0] in ("(", "(?:") and items[0][-1] == ")" and items[0][1] != "?":
            body = _search(items[0][1:-1], starts, ends)
        else:
            middle = "".join(token for item in items for token in item)
            body = _regex(f"{'' if starts else '(?s:.*)'}(?:{middle}){'' if ends else '(?s:.*)'}")
        terminals.append(" & ".join([f"({body})", *lookaheads]))
    return " | ".join(terminals)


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

"""Lark terminals for unquoted strings, which llguidance's `%json` cannot match."""

import collections
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sgl_engram.grammar.formats import FORMATS
from sgl_engram.grammar.patterns import raw, search
from sgl_engram.grammar.schema import Branch, Json, SchemaDocument, keyword, literals, types

ANY = "/(?s:.*)/"
MAX_LENGTH = 2**24  # a `maxLength` above this binds no reply, and may overflow llguidance's counter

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
            yield self._define(search(pattern))
        if pattern := FORMATS.get(str(part.get("format"))):
            yield self._define(raw(pattern))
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

"""Rules for the JSON values that match a schema, laid out as Python prints them.

llguidance's `%json` bars valid values: members out of their declared order, `1.0` as an integer, and more. So it gets
only the keywords that these rules cannot express.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, NamedTuple

from sgl_engram.grammar.errors import GrammarError
from sgl_engram.grammar.formats import FORMATS
from sgl_engram.grammar.lark import Definitions
from sgl_engram.grammar.limits import check_object
from sgl_engram.grammar.numbers import Interval, only_integers
from sgl_engram.grammar.patterns import Spelling, in_json, search, tester
from sgl_engram.grammar.schema import (
    ANNOTATIONS,
    EXPANDED,
    TYPES,
    Branch,
    Json,
    SchemaDocument,
    keyword,
    member_schemas,
    required_names,
    type_of,
)
from sgl_engram.grammar.terminals import MAX_LENGTH, literal

LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Conditions on a value as a whole, which a list of members or items cannot express.
_WHOLE_VALUE = """oneOf not if propertyNames dependencies dependentRequired dependentSchemas unevaluatedProperties
$dynamicRef $recursiveRef uniqueItems contains unevaluatedItems""".split()
_MAX_KEY_PATTERNS = 4  # of one object, since each subset of them needs a rule
_MATCHER_COST = 100  # as characters of the grammar
_INERT = ANNOTATIONS | {*EXPANDED}
_MAX_DEPTH = 16  # deeper rules are defined later, or a long chain of references would overflow the stack
# A key has one spelling only, or an unlisted member could pass for a listed one.
_KEY_CHARACTER = r'[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f])'
_CHARACTER = r'[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2})'

Member = Callable[[str, list[Any]], str | None]  # a key's terminal and its schemas -> a rule, if any value fits


class Keys(NamedTuple):
    """How an object's keys are written."""

    listed: Callable[[str], str]  # a name -> its terminal
    unlisted: str | None  # matches any key, if others than the listed ones may come
    regex: Spelling
    quote: str = ""
    separator: str = ""  # between members


def beyond_rules(branch: Branch) -> str | None:
    """A keyword that only `%json` might enforce."""
    if found := next((name for part in branch for name in _WHOLE_VALUE if part.get(name, False) is not False), None):
        return found
    if len(patterns := _key_patterns(branch)) > _MAX_KEY_PATTERNS:
        return "patternProperties"
    fewest, most = _counts(branch, "minProperties", "maxProperties")
    if fewest > max(len(required_names(branch)), 1):  # a repeated key would count twice
        return "minProperties"
    if most < MAX_LENGTH and (names := _listed_names(branch)):
        is_closed = not patterns and False in member_schemas(branch, None, set())
        return None if is_closed and len(names) <= most else "maxProperties"
    return None


def json_directive(schema: Json, lenient: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": LAYOUT | {"lenient": lenient}})


class JsonValues:
    """If `lenient`, keywords that nothing can enforce are ignored. Otherwise they fail when the grammar is compiled."""

    def __init__(self, document: SchemaDocument, lark: Definitions, lenient: bool) -> None:
        self._document, self._lark, self._lenient = document, lark, lenient
        # By the ids of a branch's parts. The branch is kept, so that they are not reused.
        self._rules: dict[tuple[frozenset[int], frozenset[str]], tuple[str | None, Branch]] = {}
        self._searches: dict[tuple[str, Spelling], str] = {}
        self._depth = 0
        self._deferred: list[tuple[str, Branch, Set[str]]] = []

    def rule(self, schemas: list[Any], kinds: Set[str] = TYPES) -> str | None:
        """Matches the values of these `kinds` that are valid under all `schemas`. None if there are plainly none."""
        branches = self._document.exclusive_branches({"allOf": schemas}, kinds)
        rules = dict.fromkeys(filter(None, (self._branch(branch, kinds) for branch in branches)))
        while self._deferred and not self._depth:
            self._define(*self._deferred.pop())
        return self._lark.rule(" | ".join(rules)) if len(rules) > 1 else next(iter(rules), None)

    def members(self, branch: Branch, member: Member, keys: Keys) -> str | None:
        """An object's members, in any order."""
        check_object(branch)
        needed, names = required_names(branch), _listed_names(branch)
        tests = {pattern: self._tester(pattern, len(names)) for pattern in _key_patterns(branch)}
        rules = {}
        for name in names:
            matching = {pattern for pattern, is_match in tests.items() if is_match(name)}
            if rule := member(keys.listed(name), member_schemas(branch, name, matching)):
                rules[name] = rule
        if not needed.keys() <= rules.keys():
            return None
        unlisted = _given(member(*each) for each in self._unlisted(branch, keys))
        fewest, most = _counts(branch, "minProperties", "maxProperties")
        if most < MAX_LENGTH and not names and unlisted and most:
            one = self._lark.rule(" | ".join(unlisted))
            return self._lark.rule(f"{one} ({keys.separator} {one}){{0,{most - 1}}}") + "?" * (not fewest)
        optional = [rule for name, rule in rules.items() if name not in needed]
        required = list(map(rules.__getitem__, needed))
        return self._lark.permutation(required, optional, unlisted * bool(most), keys.separator, not fewest)

    def _unlisted(self, branch: Branch, keys: Keys) -> Iterator[tuple[str, list[Any]]]:
        """For each subset of the patterns: the unlisted keys that match just those, and their values' schemas."""
        if not keys.unlisted:
            return
        patterns, names = _key_patterns(branch), _listed_names(branch)
        other = [keys.unlisted, *[f"~({' | '.join(map(keys.listed, names))})"] * bool(names)]
        for fits in itertools.product((False, True), repeat=len(patterns)):
            conditions = [
                f"{'' if fit else '~'}({keys.quote} {self._search(pattern, keys.regex)} {keys.quote})"
                for pattern, fit in zip(patterns, fits, strict=True)
            ]
            matching = set(itertools.compress(patterns, fits))
            yield f"({' & '.join(other + conditions)})", member_schemas(branch, None, matching)

    def _branch(self, branch: Branch, kinds: Set[str]) -> str | None:
        branch = [part for part in branch if not part.keys() <= _INERT]
        if (key := (frozenset(map(id, branch)), frozenset(kinds))) not in self._rules:
            self._rules[key] = (name := self._lark.new_name()), branch
            if self._depth >= _MAX_DEPTH:
                self._deferred.append((name, branch, kinds))
            elif not self._define(name, branch, kinds):
                self._rules[key] = None, branch
        return self._rules[key][0]

    def _define(self, name: str, branch: Branch, kinds: Set[str]) -> bool:
        self._depth += 1
        options = _given(self._options(branch, self._document.branch_types(branch) & kinds))
        self._depth -= 1
        if options:
            self._lark.add(f"{name}: {' | '.join(options)}")
        return bool(options)

    def _options(self, branch: Branch, kinds: Set[str]) -> Iterator[str | None]:
        if kinds and beyond_rules(branch):
            yield self._json(branch, kinds)
            return
        values = self._document.branch_literals(branch)
        for kind in sorted(kinds):
            listed = None if values is None else [value for value in values if type_of(value) == kind]
            if kind in ("object", "array"):
                shapes = [branch] if listed is None else [[*branch, _shape(value)] for value in listed]
                yield from map(self._object if kind == "object" else self._array, shapes)
            elif kind == "string":
                yield self._string(branch, listed)
            elif kind == "number":
                yield self._number(branch, listed)
            else:
                yield self._literals(listed or ([None] if kind == "null" else [True, False]))

    def _object(self, branch: Branch) -> str | None:
        def member(key: str, schemas: list[Any]) -> str | None:
            value = self.rule(schemas)
            return value and self._lark.rule(f'{self._lark.terminal(key)} ": " {value}')

        any_key = self._lark.terminal(f'/"({_KEY_CHARACTER})*"/')
        members = self.members(branch, member, Keys(_spelling, any_key, in_json, literal('"'), '", "'))
        return members and f'"{{" {members} "}}"'

    def _array(self, branch: Branch) -> str | None:
        fewest, most = _counts(branch, "minItems", "maxItems")
        layouts = list(map(_items, branch))
        leading = max([1, *(len(first) for first, _ in layouts)])
        rule = None  # for the items from `at` on
        for at in range(leading, -1, -1):
            item = at < most and self.rule([first[at] if at < len(first) else rest for first, rest in layouts])
            if at == leading and item and fewest <= most:
                rule = f'(", " {item}){_repeats(max(fewest - at, 0), most - at * (most < MAX_LENGTH))}'
            elif item and rule is not None:
                separator = '", "' if at else ""
                rule = self._lark.rule(f"{separator} {item} {rule}") + "?" * (at >= fewest)
            else:
                rule = "" if fewest <= min(at, most) else None
        return None if rule is None else f'"[" {rule} "]"'

    def _string(self, branch: Branch, listed: list[Any] | None) -> str | None:
        shortest, longest = _counts(branch, "minLength", "maxLength")
        if listed is not None and not (listed := [text for text in listed if shortest <= len(text) <= longest]):
            return None
        patterns = list(filter(None, (keyword(part, "pattern", str, "") for part in branch)))
        patterns += [f"^(?:{regex})$" for part in branch if (regex := FORMATS.get(str(part.get("format"))))]
        if listed:
            tests = [self._tester(pattern, len(listed)) for pattern in patterns]
            return self._literals([text for text in listed if all(is_match(text) for is_match in tests)])
        if shortest > longest:
            return None
        if not patterns:
            return self._lark.terminal(f'/"({_CHARACTER}){_repeats(shortest, longest)}"/')
        conditions = [
            f"/({_KEY_CHARACTER}){_repeats(shortest, longest)}/",
            *(self._search(p, in_json) for p in patterns),
        ]
        return self._lark.terminal(rf'"\"" ({" & ".join(conditions)}) "\""')

    def _search(self, pattern: str, spell: Spelling) -> str:
        if (pattern, spell) not in self._searches:
            self._lark.charge(_MATCHER_COST * (pattern.count("[") + pattern.count("\\")))  # one for each class
            self._searches[pattern, spell] = self._lark.terminal(search(pattern, spell))
        return self._searches[pattern, spell]

    def _tester(self, pattern: str, texts: int) -> Callable[[str], bool]:
        self._lark.charge(_MATCHER_COST + len(pattern) + texts)
        return tester(pattern)

    def _number(self, branch: Branch, listed: list[Any] | None) -> str | None:
        is_whole, interval = only_integers(branch), Interval.of(branch)
        if any("multipleOf" in part for part in branch):
            return self._json(branch, {"number"}) + ' ".0"?' * is_whole
        if listed is None:
            numbers = interval.terminal(is_whole)
            return numbers and self._lark.terminal(numbers)
        listed = [number for number in listed if interval.has(number) and not (is_whole and number % 1)]
        whole = [number for number in listed if number % 1 == 0 and abs(number) < 2**53]
        return self._literals([*listed, *map(int, whole), *map(float, whole)])

    def _literals(self, values: list[Any]) -> str | None:
        return self._lark.terminal(" | ".join(dict.fromkeys(map(_spelling, values)))) if values else None

    def _json(self, branch: Branch, kinds: Set[str]) -> str:
        return self._lark.rule(json_directive(self._document.standalone(_merged(branch, kinds)), self._lenient))


def _merged(branch: Branch, kinds: Set[str]) -> Json:
    unused = _INERT | {"type"} | (set() if "string" in kinds else {"minLength", "maxLength", "pattern", "format"})
    first, *rest = [{name: value for name, value in part.items() if name not in unused} for part in branch] or [{}]
    first["type"] = sorted("integer" if kind == "number" and only_integers(branch) else kind for kind in kinds)
    return {"allOf": [first, *rest]} if rest else first


def _listed_names(branch: Branch) -> dict[str, None]:
    names = dict.fromkeys(name for part in branch for name in keyword(part, "properties", dict, {}))
    return names | required_names(branch)


def _key_patterns(branch: Branch) -> list[str]:
    return list(dict.fromkeys(each for part in branch for each in keyword(part, "patternProperties", dict, {})))


def _shape(value: Json | list[Any]) -> Json:
    """The schema that only `value` matches."""
    if not isinstance(value, dict):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    properties = {name: {"const": member} for name, member in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _items(schema: Json) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and that of the rest."""
    if isinstance(schema.get("items"), list):  # before draft 2020-12
        return schema["items"], schema.get("additionalItems", True)
    return keyword(schema, "prefixItems", list, []), schema.get("items", True)


def _counts(branch: Branch, least: str, most: str) -> tuple[int, int]:
    fewest = max([0, *(keyword(part, least, int, 0) for part in branch)])
    if fewest >= MAX_LENGTH:
        raise GrammarError(f"no reply can meet its `{least}`")
    return fewest, min([MAX_LENGTH, *(keyword(part, most, int, MAX_LENGTH) for part in branch)])


def _repeats(fewest: int, most: int) -> str:
    return f"{{{fewest},{most}}}" if most < MAX_LENGTH else f"{{{fewest},}}" if fewest else "*"


def _spelling(value: Any) -> str:
    return literal(json.dumps(value, ensure_ascii=False))


def _given(rules: Iterable[str | None]) -> list[str]:
    return list(filter(None, rules))

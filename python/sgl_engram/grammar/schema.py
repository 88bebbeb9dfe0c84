"""Walking a JSON Schema: its references, unions and intersections."""

import itertools
from collections.abc import Hashable, Iterator, Set
from typing import Any
from urllib.parse import unquote

from sgl_engram.grammar.errors import GrammarError
from sgl_engram.grammar.formats import FORMATS

Json = dict[str, Any]
Branch = list[Json]  # schemas that must all hold, whose `$ref`, `allOf` and `anyOf` have been expanded

MAX_EXPANDED_SCHEMAS = 200_000  # references and unions can multiply without end
MAX_EXCLUSIVE_OPTIONS = 64  # of a `oneOf`, each of which is compared with every other
_TYPE_NAMES = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
TYPES = frozenset(_TYPE_NAMES.values())
ANNOTATIONS = frozenset("$schema $id id $comment $defs definitions title description default examples".split())
EXPANDED = ("$ref", "allOf", "anyOf")
_COMPARED_DEPTH = 2  # how deep the member may lie that tells two options apart
_ONE_SCHEMA = frozenset("items additionalItems additionalProperties contains propertyNames not if then else".split())
_SCHEMA_LISTS = frozenset(("allOf", "anyOf", "oneOf", "prefixItems", "items"))
_SCHEMA_MAPS = frozenset(("properties", "patternProperties", "dependentSchemas"))


class SchemaDocument:
    """The schemas that its methods take are parts of `root`."""

    def __init__(self, root: Json, max_expanded: int = MAX_EXPANDED_SCHEMAS) -> None:
        self.root = root
        self._expanded, self._max_expanded = 0, max_expanded
        self._derived: dict[tuple[int, tuple[str, ...]], tuple[Json, Json]] = {}

    def branches(self, schema: Any) -> list[Branch]:
        """A value is valid if it matches any one of these."""
        if isinstance(schema, bool):
            return [[]] if schema else []
        if not isinstance(schema, dict):
            raise GrammarError(f"a schema must be an object or a boolean, not {str(schema)[:100]!r}")
        factors = [self.branches(self._resolve(schema["$ref"]))] if "$ref" in schema else []
        factors += map(self.branches, keyword(schema, "allOf", list, []))
        if "anyOf" in schema:
            factors.append([each for option in keyword(schema, "anyOf", list, []) for each in self.branches(option)])
        product = [[schema]]
        self.count(1)
        for factor in factors:
            self.count(len(factor) * sum(map(len, product)) + len(product) * sum(map(len, factor)))
            product = [left + right for left in product for right in factor]
        return product

    def allowed_types(self, schema: Any) -> set[str]:
        """It may hold a type that no valid value has, but lacks none that one has."""
        return {name for branch in self.branches(schema) for name in self.branch_types(branch)}

    def exclusive_branches(self, schema: Any, kinds: Set[str]) -> Iterator[Branch]:
        """As `branches`, for values of these `kinds`. A `oneOf` is expanded too, if its options can be told apart."""
        for branch in self.branches(schema):
            at = next((at for at, part in enumerate(branch) if "oneOf" in part), None)
            if at is None or (options := self._exclusive_options(branch, at, kinds)) is None:
                yield branch
                continue
            for option in options:
                yield from self.exclusive_branches({"allOf": option}, kinds)

    def standalone(self, schema: Json) -> Json:
        """A document for `schema` alone, with the definitions that it reaches and without annotations."""
        names: dict[str, str] = {}
        unvisited: list[str] = []

        def copy(part: Any) -> Any:
            self.count(1)
            if not isinstance(part, dict):
                return part
            copied = {key: value for key, value in part.items() if key not in ANNOTATIONS}
            for key, value in copied.items():
                if key in _SCHEMA_LISTS and isinstance(value, list):
                    copied[key] = list(map(copy, value))
                elif key in _SCHEMA_MAPS and isinstance(value, dict):
                    copied[key] = {name: copy(member) for name, member in value.items()}
                elif key in _ONE_SCHEMA:
                    copied[key] = copy(value)
                elif key == "enum" and isinstance(value, list):
                    self.count(len(value))
            if str(copied.get("format")) not in FORMATS:
                copied.pop("format", None)
            if reference := keyword(part, "$ref", str, ""):
                if reference not in names:
                    names[reference] = f"d{len(names)}"
                    unvisited.append(reference)
                copied["$ref"] = f"#/$defs/{names[reference]}"
            return copied

        document: Json = copy(schema)
        while unvisited:
            reference = unvisited.pop()
            document.setdefault("$defs", {})[names[reference]] = copy(self._resolve(reference))
        return document

    def count(self, schemas: int) -> None:
        self._expanded += schemas
        if self._expanded > self._max_expanded:
            raise GrammarError(f"its references and unions expand to over {self._max_expanded} schemas")

    def branch_types(self, branch: Branch) -> set[str]:
        allowed = set(TYPES)
        for part in branch:
            allowed &= types(part)
            if "oneOf" in part:
                allowed &= self.allowed_types({"anyOf": part["oneOf"]})
        values = self.branch_literals(branch)
        return allowed if values is None else allowed & set(map(type_of, values))

    def branch_literals(self, branch: Branch) -> list[Any] | None:
        """The values that every `enum` and `const` leaves, if there is any of those."""
        lists = [values for part in branch if (values := literals(part)) is not None]
        self.count(sum(map(len, lists)))
        others = [set(map(_hashable, values)) for values in lists[1:]]
        return [value for value in lists[0] if all(_hashable(value) in each for each in others)] if lists else None

    def _exclusive_options(self, branch: Branch, at: int, kinds: Set[str]) -> list[list[Any]] | None:
        """For each option of the `oneOf` in `branch[at]`: the schemas that hold if it alone matches."""
        options = keyword(branch[at], "oneOf", list, [])
        if len(options) > MAX_EXCLUSIVE_OPTIONS:
            return None
        rest = [self._without(part, EXPANDED + ("oneOf",) * (index == at)) for index, part in enumerate(branch)]
        exclusive = [[*rest, option] for option in options]
        for own, other in itertools.permutations(range(len(options)), 2):
            if self._is_empty([*rest, options[own], options[other]], kinds, _COMPARED_DEPTH):
                continue
            only_requires = isinstance(options[other], dict) and options[other].keys() - ANNOTATIONS == {"required"}
            if not only_requires:
                return None
            exclusive[own].append(self._lacking(options[other]))
        return exclusive

    def _is_empty(self, schemas: list[Any], kinds: Set[str], depth: int) -> bool:
        """Whether types, literals and required members show that no value of these `kinds` matches all `schemas`."""
        for branch in self.branches({"allOf": schemas}):
            allowed = self.branch_types(branch) & kinds
            members = (member_schemas(branch, name) for name in required_names(branch) if depth)
            if allowed - {"object"} or (allowed and not any(self._is_empty(m, TYPES, depth - 1) for m in members)):
                return False
        return True

    def _without(self, part: Json, names: tuple[str, ...]) -> Json:
        if part.keys().isdisjoint(names):
            return part
        return self._derive(part, names, {name: value for name, value in part.items() if name not in names})

    def _lacking(self, part: Json) -> Json:
        """Matches the objects that lack a member which `part` requires."""
        options = [{"properties": {name: False}} for name in required_names([part])]
        return self._derive(part, (), {"type": "object", "anyOf": options})

    def _derive(self, part: Json, how: tuple[str, ...], derived: Json) -> Json:
        """The same object each time, since a recursive schema is recognised by the ids of its parts."""
        return self._derived.setdefault((id(part), how), (part, derived))[1]

    def _resolve(self, reference: Any) -> Any:
        document, _, pointer = unquote(str(reference)).partition("#")
        target: Any = self.root
        try:
            if document not in ("", str(self.root.get("$id")).rstrip("#")):
                raise LookupError
            if pointer and not pointer.startswith("/"):
                return next(part for part in objects(self.root) if part.get("$anchor") == pointer)
            for step in pointer.split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError, StopIteration):
            raise GrammarError(f"the `$ref` {str(reference)[:100]!r} points to nothing in the schema") from None
        return target


def keyword(schema: Json, name: str, kind: type, default: Any) -> Any:
    if (value := schema.get(name)) is None:
        return default
    if not isinstance(value, kind):
        raise GrammarError(f"`{name}` cannot be {str(value)[:100]!r}")
    return value


def types(schema: Json) -> set[str]:
    """An integer counts as a number."""
    named = schema.get("type", [*TYPES])
    names = {"number" if name == "integer" else str(name) for name in (named if isinstance(named, list) else [named])}
    if unknown := names - TYPES:
        raise GrammarError(f"there is no type {min(unknown)[:100]!r}")
    return names


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "array")  # `Engine` may be given a tuple


def literals(schema: Json) -> list[Any] | None:
    """The values that `enum` and `const` leave, if either is there."""
    values: list[Any] | None = keyword(schema, "enum", list, None)
    if "const" not in schema:
        return values
    return [schema["const"]] if values is None or schema["const"] in values else []


def required_names(branch: Branch) -> dict[str, None]:
    """Draft 3's `required: true`, on a member's own schema, names none."""
    parts = (part for part in branch if not isinstance(part.get("required"), bool))
    return dict.fromkeys(str(name) for part in parts for name in keyword(part, "required", list, []))


def member_schemas(branch: Branch, name: str | None, matching: Set[str] | None = None) -> list[Any]:
    """Those that an object's member must match. None stands for any name that the branch does not list.

    `matching` are the `patternProperties` that match the name. If they are not known, only what is certain is returned.
    """
    schemas = []
    for part in branch:
        patterns = keyword(part, "patternProperties", dict, {})
        own = [each for pattern, each in patterns.items() if pattern in (matching or ())]
        own += [listed[name]] if name in (listed := keyword(part, "properties", dict, {})) else []
        may_match = matching is None and bool(patterns)
        schemas += own or [may_match or part.get("additionalProperties", True)]
    return schemas


def _hashable(value: Any) -> Hashable:
    """Equal for equal JSON values: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((name, _hashable(member)) for name, member in value.items())
    return tuple(map(_hashable, value)) if type_of(value) == "array" else (type_of(value), value)


def objects(value: Any) -> Iterator[Json]:
    """Every object in a JSON value, at any depth."""
    stack = [value]
    while stack:
        if isinstance(value := stack.pop(), dict):
            yield value
            stack += value.values()
        elif isinstance(value, list):
            stack += value

"""Walking a JSON Schema: its references, unions and intersections."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from sgl_engram.grammar.errors import GrammarError

Json = dict[str, Any]
Branch = list[Json]  # schemas that must all hold, whose `$ref`, `allOf` and `anyOf` have been expanded

MAX_EXPANDED_SCHEMAS = 200_000  # references and unions can multiply without end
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
_EXPANDED_OR_STRING = ANNOTATIONS | {"$ref", "allOf", "anyOf", "minLength", "maxLength", "pattern", "format"}
_ONE_SCHEMA = frozenset("items additionalItems additionalProperties contains propertyNames not if then else".split())
_SCHEMA_LISTS = frozenset(("allOf", "anyOf", "oneOf", "prefixItems", "items"))
_SCHEMA_MAPS = frozenset(("properties", "patternProperties", "dependentSchemas"))
_ENFORCED_FORMATS = "date time date-time duration email hostname ipv4 ipv6 uuid uri".split()


class SchemaDocument:
    """The schemas that its methods take are parts of `root`."""

    def __init__(self, root: Json, max_expanded: int = MAX_EXPANDED_SCHEMAS) -> None:
        self.root = root
        self._expanded, self._max_expanded = 0, max_expanded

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
        return {name for branch in self.branches(schema) for name in self._branch_types(branch)}

    def without_strings(self, schema: Any) -> Json | None:
        """A schema for the valid values that are not strings. None if there are plainly none."""
        options = []
        for branch in self.branches(schema):
            if others := self._branch_types(branch) - {"string"}:
                parts = (
                    {key: value for key, value in part.items() if key not in _EXPANDED_OR_STRING} for part in branch
                )
                first, *rest = [part for part in parts if part] or [{}]
                named = first.get("type", others)
                is_integer = "number" not in ([named] if isinstance(named, str) else named)
                first["type"] = sorted("integer" if name == "number" and is_integer else name for name in others)
                options.append({"allOf": [first, *rest]} if rest else first)
        return {"anyOf": options} if options else None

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
            if copied.get("format") not in _ENFORCED_FORMATS:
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

    def _branch_types(self, branch: Branch) -> set[str]:
        allowed = set(TYPES)
        for part in branch:
            allowed &= types(part)
            if (values := literals(part)) is not None:
                self.count(len(values))
                allowed &= set(map(type_of, values))
            if "oneOf" in part:
                allowed &= self.allowed_types({"anyOf": part["oneOf"]})
        return allowed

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


def objects(value: Any) -> Iterator[Json]:
    """Every object in a JSON value, at any depth."""
    stack = [value]
    while stack:
        if isinstance(value := stack.pop(), dict):
            yield value
            stack += value.values()
        elif isinstance(value, list):
            stack += value

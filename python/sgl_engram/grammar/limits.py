"""Refusing a grammar that would take long to compile, before the compiler starts: nothing can interrupt it."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from sgl_engram.grammar.errors import GrammarError
from sgl_engram.grammar.schema import Json, SchemaDocument, objects

MAX_GRAMMAR_CHARACTERS = 1_000_000
# Compiling takes time in the square of each of these.
MAX_OPTIONAL_PROPERTIES = 480  # of one object; llguidance cannot follow many more in any case
MAX_PROPERTIES = 10_000
MAX_OBJECT_PROPERTIES = 5_000
MAX_PATTERN_PROPERTIES = 100
MAX_GBNF_RULES = 1_000

_INLINE_SCHEMA = re.compile(r"%json\s*(?=\{)")


def check_characters(count: int) -> None:
    _check(count, MAX_GRAMMAR_CHARACTERS, "characters")


def check_gbnf(text: str) -> None:
    _check(text.count("::="), MAX_GBNF_RULES, "rules")


def check_lark(text: str) -> None:
    check_schemas(list(_inline_schemas(text)))


def check_schemas(schemas: list[Any]) -> None:
    properties = patterns = 0
    for schema in schemas:
        document = SchemaDocument(schema)
        for part in objects(schema):
            properties += len(_names([part], "properties") | _names([part], "required"))
            patterns += len(_names([part], "patternProperties"))
            _check(properties, MAX_PROPERTIES, "properties")
            _check(patterns, MAX_PATTERN_PROPERTIES, "`patternProperties`")
            for branch in _merged(document, part):
                check_object(branch)


def check_object(branch: list[Json]) -> None:
    required = _names(branch, "required")
    optional = _names(branch, "properties") - required
    _check(len(optional), MAX_OPTIONAL_PROPERTIES, "optional properties in one object")
    _check(len(optional) + len(required), MAX_OBJECT_PROPERTIES, "properties in one object")


def _merged(document: SchemaDocument, part: Json) -> list[list[Json]]:
    """`part`, with the schemas whose properties the compiler will add to its own."""
    if "allOf" in part or ("properties" in part and ("$ref" in part or "anyOf" in part)):
        with contextlib.suppress(GrammarError, RecursionError):  # the compiler says what is wrong with it
            branches = document.branches(part)
            document.count(sum(len(_names([each], "properties")) for branch in branches for each in branch))
            return branches
    return [[part]]


def _names(parts: list[Json], keyword: str) -> set[str]:
    return {str(name) for part in parts if isinstance(part.get(keyword), dict | list) for name in part[keyword]}


def _inline_schemas(lark: str) -> Iterator[Any]:
    end = 0
    while match := _INLINE_SCHEMA.search(lark, end):
        try:
            schema, end = json.JSONDecoder().raw_decode(lark, match.end())
            yield schema
        except json.JSONDecodeError as error:  # a literal that spells the directive
            end = error.pos


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise GrammarError(f"it has over {limit} {what}")

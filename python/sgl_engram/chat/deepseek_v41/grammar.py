"""DSML tool calls as a grammar, in llguidance's dialect of Lark."""

import json
from typing import Any

from sgl_engram.chat.conversation import CallRules, ChatError, Schema, Tool
from sgl_engram.chat.deepseek_v41.parser import DSML

# Keywords that say nothing about which values are valid.
NOTES = frozenset("$schema $id $comment $defs definitions title description default examples deprecated".split())
OBJECT_KEYWORDS = NOTES | {"type", "properties", "required", "additionalProperties"}
MAX_UNFOLDED = 2**24  # characters, when each reference has brought a copy of its tool's whole schema
JSON_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}

# A lexeme is as long as it can be, so free text has to include the bracket that comes before the DSML token.
COMMON = rf"""
any_parameter: "<" dsml " parameter name=\"" NAME (raw | json_start any_json json_end)
any_json: %json {json.dumps(JSON_LAYOUT)}
raw: raw_start RAW_VALUE dsml " parameter>\n"
raw_start: "\" string=\"true\">"
json_start: "\" string=\"false\">"
json_end: "</" dsml " parameter>\n"
NAME: /[^"\n]+/ & TEXT
TEXT: /(?s:.*)/ & ~/(?s:.*){DSML}(?s:.*)/
RAW_VALUE: TEXT "</"
TEXT_BEFORE_CALLS: TEXT "<"
"""


def call_grammar(rules: CallRules, answer: Schema | None, dsml_token: int) -> str:
    schemas = [json.dumps(tool.parameters) for tool in rules.tools if tool.strict]
    if sum(len(text) * (1 + text.count('"$ref"')) for text in schemas) > MAX_UNFOLDED:
        raise ChatError("The schemas of the tools are too large to enforce.")
    if rules.required:
        start = r'"\n\n<" calls'
    elif answer is None:
        start = "TEXT? | TEXT_BEFORE_CALLS calls"
    else:
        start = rf'"\n\n<" calls | {_json(answer)}'
    lines = [
        f"start: {start}",
        f"dsml: <[{dsml_token}]>",
        rf'calls: dsml " calls>\n" call{"+" if rules.parallel else ""} "</" dsml " calls>"',
        r'call: "<" dsml " invoke name=\"" tool "</" dsml " invoke>\n"',
        "tool: " + " | ".join(f"tool_{index}" for index in range(len(rules.tools))),
    ]
    for index, tool in enumerate(rules.tools):
        opening = _literal(f'{tool.name}">\n')
        # The template writes an empty line where a call has no arguments.
        lines.append(rf"tool_{index}: {opening} {_arguments(tool) if tool.strict else 'any_parameter*'} " + r'"\n"?')
    return "\n".join(lines) + COMMON


def _arguments(tool: Tool) -> str:
    """The declared parameters, in their order."""
    schema = tool.parameters
    if unknown := sorted(schema.keys() - OBJECT_KEYWORDS):
        raise ChatError(f"The tool {tool.name} cannot be strict: its parameters have `{unknown[0]}` at the top.")
    properties, required = schema.get("properties") or {}, schema.get("required") or []
    if not isinstance(properties, dict) or not isinstance(required, list) or not all(map(_is_name, required)):
        raise ChatError(f"The tool {tool.name} needs an object for `properties` and a list of names for `required`.")
    others = schema.get("additionalProperties", True)
    if not properties and not required and others is True:
        return "any_parameter*"
    rules = []
    for name, value in (properties | {name: others for name in required if name not in properties}).items():
        if not _is_name(name):
            raise ChatError(f"The tool {tool.name} has a parameter whose name cannot be written in a call: {name!r}.")
        opening = _literal(f' parameter name="{name}')
        rules.append(f'("<" dsml {opening} ({_value(value, schema)})){"" if name in required else "?"}')
    return " ".join(rules)


def _value(schema: Any, root: Schema) -> str:
    """Strings are written raw, as the model has learnt, where that can be checked. Any value can be written as JSON."""
    rules = {key: value for key, value in schema.items() if key not in NOTES} if isinstance(schema, dict) else None
    match rules:
        case {"type": "string", **others} if not others:
            return "raw"
        case {"anyOf": [_, *_] as options, **others} if not others:
            return " | ".join(_value(option, root) for option in options)
        case {"type": [_, *_] as types, **others} if not others:
            return " | ".join(_value({"type": name}, root) for name in types)
        case {"enum": [_, *_] as words, **others} if others in ({}, {"type": "string"}) and all(map(_is_name, words)):
            return f"raw_start ({' | '.join(map(_literal, words))}) json_end"
    if '"$ref"' in json.dumps(schema):
        schema = {"allOf": [_rerooted(schema)], "$defs": {"root": _rerooted(root)}}
    return f"json_start {_json(schema if isinstance(schema, dict) else {'allOf': [schema]})} json_end"


def _rerooted(schema: Any) -> Any:
    """`schema`, for when the document that its references point into has moved to `#/$defs/root`."""
    if isinstance(schema, list):
        return list(map(_rerooted, schema))
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rerooted(value) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = "#/$defs/root" + target[1:]
    return moved


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value != "" and not any(bad in value for bad in ('"', "\n", DSML))


def _json(schema: Schema) -> str:
    return "%json " + json.dumps(schema | JSON_LAYOUT)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

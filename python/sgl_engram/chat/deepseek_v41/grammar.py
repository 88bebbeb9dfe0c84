"""DSML tool calls as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from sgl_engram.chat.conversation import CallRules, ChatError, Schema, Tool
from sgl_engram.chat.deepseek_v41.markup import DSML, Markers
from sgl_engram.grammar.errors import GrammarError
from sgl_engram.grammar.limits import check_characters, check_object
from sgl_engram.grammar.schema import Branch, SchemaDocument, keyword, types
from sgl_engram.grammar.terminals import ANY, RawStrings, exponent_numbers, literal

JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Conditions on the arguments as a whole, which a list of parameters cannot express.
UNENFORCEABLE = """oneOf not if enum const patternProperties propertyNames minProperties maxProperties dependencies
dependentRequired dependentSchemas unevaluatedProperties $dynamicRef""".split()
PARAMETER_BITS = 64  # of the value that a parametric rule carries

# A lexeme is as long as it can be, so free text has to include the bracket that comes before the DSML token.
COMMON = rf"""
call: "<" dsml " invoke name=\"" tool "\n"? "</" dsml " invoke>\n"
any_parameter: "<" dsml " parameter name=\"" NAME "\"" (AS_STRING ANY_STRING | AS_JSON any_json "</") end_parameter
any_json: %json {json.dumps({"x-guidance": JSON_LAYOUT})}
end_parameter: dsml " parameter>\n"
AS_STRING: " string=\"true\">"
AS_JSON: " string=\"false\">"
ANY_STRING: {ANY} "</"
NAME: /[^"\n]+/
TEXT: {ANY} & ~/(?s:.*){DSML}(?s:.*)/
TEXT_BEFORE_CALLS: TEXT "<"
"""


def call_grammar(rules: CallRules, answer: Schema | None, markers: Markers, loose_schemas: bool) -> str:
    if rules.required:
        start = r'"\n\n<" calls'
    elif answer is None:
        grounded = f"(TEXT? <[{','.join(map(str, markers.grounding))}]>)* " if markers.grounding else ""
        start = f"{grounded}(TEXT? | TEXT_BEFORE_CALLS calls)"
    else:
        start = rf'"\n\n<" calls | {_json(answer)}'
    lark, tools = _Definitions(), []
    for tool in rules.tools:
        try:
            arguments = _Arguments(tool, lark).rule() if tool.strict or loose_schemas else "any_parameter*"
        except (GrammarError, RecursionError) as error:
            cause = error if isinstance(error, GrammarError) else "it is nested too deeply, or refers only to itself"
            raise ChatError(f"The schema of the tool {tool.name} cannot be enforced: {cause}.") from None
        tools.append(literal(f'{tool.name}">\n') + f" {arguments}")
    lines = [
        f"start: {start}",
        f"dsml: <[{markers.dsml}]>",
        rf'calls: dsml " calls>\n" call{"+" if rules.parallel else ""} "</" dsml " calls>"',
        f"tool: {' | '.join(tools)}",
    ]
    # When it forces bytes, llguidance panics at the special token after an intersection that has reached its end.
    options = ['%llguidance {"no_forcing": true}'] * lark.has_intersection
    return "\n".join(options + lines + lark.lines) + COMMON


class _Definitions:
    """Names rules and terminals. Equal ones share a name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.has_intersection = False
        self._names: dict[tuple[str, str], str] = {}
        self._characters = 0

    def rule(self, body: str) -> str:
        return self._name("r", body, lambda name: f"{name}: {body}")

    def terminal(self, body: str) -> str:
        self.has_intersection |= " & " in body
        return self._name("T", body, lambda name: f"{name}: {body}")

    def permutation(self, required: list[str], optional: list[str], repeatable: list[str]) -> str:
        """Each rule has a bit that says whether it has come. Those past the last bit may repeat."""
        once = (required + optional)[:PARAMETER_BITS]
        repeatable = (required + optional)[PARAMETER_BITS:] + repeatable

        def line(name: str) -> str:
            done = f'"" %if is_ones([0:{min(len(required), PARAMETER_BITS)}])' if required else '""'
            steps = [f"{rule} {name}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(once)]
            return f"{name}::_: " + "\n | ".join([done, *steps, *(f"{rule} {name}::_" for rule in repeatable)])

        return self._name("p", line(""), line) + "::0x0"

    def _name(self, prefix: str, body: str, line: Callable[[str], str]) -> str:
        if (prefix, body) not in self._names:
            name = self._names[prefix, body] = f"{prefix}{len(self._names)}"
            self.lines.append(line(name))
            self._characters += len(self.lines[-1])
            check_characters(self._characters)
        return self._names[prefix, body]


class _Arguments:
    """One tool's parameters. Strings are raw and other values JSON, as the model was trained to write them."""

    def __init__(self, tool: Tool, lark: _Definitions) -> None:
        self._strict, self._lark = tool.strict, lark
        self._document = SchemaDocument(tool.parameters)
        self._strings = RawStrings(self._document, lark.terminal)

    def rule(self) -> str:
        branches = self._document.branches(self._document.root)
        objects = [branch for branch in branches if all("object" in types(part) for part in branch)]
        if not objects:
            raise GrammarError("it allows no object")
        return self._lark.rule(" | ".join(map(self._object, objects)))

    def _object(self, branch: Branch) -> str:
        if found := next((name for part in branch for name in UNENFORCEABLE if name in part), None):
            raise GrammarError(f"it has `{found}` at the top")
        check_object(branch)
        declared = [keyword(part, "properties", dict, {}) for part in branch]
        required = dict.fromkeys(str(name) for part in branch for name in keyword(part, "required", list, []))
        others = [part.get("additionalProperties", True) for part in branch]
        names = dict.fromkeys(name for properties in declared for name in properties) | required
        parameters = {}
        for name in names:
            if not name or '"' in name or "\n" in name:
                raise GrammarError(f"a call cannot spell the parameter name {name[:100]!r}")
            if rule := self._parameter(literal(name), (own.get(name, other) for own, other in zip(declared, others))):
                parameters[name] = rule
            elif name in required:
                raise GrammarError(f"it requires {name[:100]!r}, and allows no value for it")
        extra = None
        # A schema that lists parameters and is silent on others does not invite the model to invent any.
        if not names or any("additionalProperties" in part for part in branch):
            extra = self._parameter(f"(NAME & ~({' | '.join(map(literal, names))}))" if names else "NAME", others)
        repeatable = [extra] if extra else []
        if self._strict or not parameters:
            ordered = [rule + "?" * (name not in required) for name, rule in parameters.items()]
            return " ".join([*ordered, *(f"{rule}*" for rule in repeatable)]) or '""'
        optional = [rule for name, rule in parameters.items() if name not in required]
        return self._lark.permutation([parameters[name] for name in required], optional, repeatable)

    def _parameter(self, name: str, schemas: Iterable[Any]) -> str | None:
        """`name` is a terminal, and the value must match all of `schemas`. None if no value can."""
        binding = [schema for schema in schemas if schema is not True]
        schema = binding[0] if len(binding) == 1 else {"allOf": binding or [True]}
        forms = []
        if strings := self._strings.terminal(schema):
            forms.append("AS_STRING " + ("ANY_STRING" if strings == ANY else self._lark.terminal(f'{strings} "</"')))
        if others := self._document.without_strings(schema):
            values = [self._lark.rule(_json(self._document.standalone(others), lenient=not self._strict))]
            values += map(self._lark.terminal, filter(None, map(exponent_numbers, self._document.branches(schema))))
            forms.append(f'AS_JSON ({" | ".join(values)}) "</"')
        if not forms:
            return None
        opening = self._lark.terminal(rf'" parameter name=\"" {name} "\""')
        return self._lark.rule(f'"<" dsml {opening} ({" | ".join(forms)}) end_parameter')


def _json(schema: Schema, lenient: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": JSON_LAYOUT | {"lenient": lenient}})

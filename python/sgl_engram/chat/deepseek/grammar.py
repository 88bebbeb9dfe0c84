"""DSML tool calls as a grammar, in llguidance's dialect of Lark."""

from typing import Any

from sgl_engram.chat.conversation import CallRules, ChatError, Schema, Tool
from sgl_engram.chat.deepseek.markup import DSML, Markers
from sgl_engram.chat.deepseek.versions import ChatVersion
from sgl_engram.grammar.errors import GrammarError
from sgl_engram.grammar.json_values import JsonValues, Keys, beyond_rules, json_directive
from sgl_engram.grammar.lark import Definitions
from sgl_engram.grammar.patterns import raw
from sgl_engram.grammar.schema import TYPES, Branch, SchemaDocument, types
from sgl_engram.grammar.terminals import ANY, RawStrings, literal


def _common_rules(version: ChatVersion) -> str:
    """A lexeme is as long as it can be, so free text has to include the bracket that comes before the DSML token."""
    invoke, parameter = version.invoke_tag, version.parameter_tag
    return rf"""
call: "<" dsml "{invoke} name=\"" tool "\n"? "</" dsml "{invoke}>\n"
any_parameter: "<" dsml "{parameter} name=\"" NAME "\"" (AS_STRING ANY_STRING | AS_JSON any_json "</") end_parameter
any_json: {json_directive({})}
end_parameter: dsml "{parameter}>\n"
AS_STRING: " string=\"true\">"
AS_JSON: " string=\"false\">"
ANY_STRING: {ANY} "</"
NAME: /[^"\n]+/
TEXT: {ANY} & ~/(?s:.*){DSML}(?s:.*)/
TEXT_BEFORE_CALLS: TEXT "<"
"""


def call_grammar(
    rules: CallRules, answer: Schema | None, markers: Markers, version: ChatVersion, loose_schemas: bool
) -> str:
    if rules.required:
        start = r'"\n\n<" calls'
    elif answer is None:
        grounded = f"(TEXT? <[{','.join(map(str, markers.grounding))}]>)* " if markers.grounding else ""
        start = f"{grounded}(TEXT? | TEXT_BEFORE_CALLS calls)"
    else:
        start = rf'"\n\n<" calls | {json_directive(answer)}'
    lark, tools = Definitions(), []
    for tool in rules.tools:
        try:
            arguments = _Arguments(tool, lark, version).rule() if tool.strict or loose_schemas else "any_parameter*"
        except (GrammarError, RecursionError) as error:
            cause = error if isinstance(error, GrammarError) else "it is nested too deeply, or refers only to itself"
            raise ChatError(f"The schema of the tool {tool.name} cannot be enforced: {cause}.") from None
        tools.append(literal(f'{tool.name}">\n') + f" {arguments}")
    lines = [
        f"start: {start}",
        f"dsml: <[{markers.dsml}]>",
        rf'calls: dsml "{version.calls_tag}>\n" call{"+" if rules.parallel else ""} "</" dsml "{version.calls_tag}>"',
        f"tool: {' | '.join(tools)}",
    ]
    # When it forces bytes, llguidance panics at the special token after an intersection that has reached its end.
    options = ['%llguidance {"no_forcing": true}'] * lark.has_intersection
    return "\n".join(options + lines + lark.lines) + _common_rules(version)


class _Arguments:
    """One tool's parameters. Strings are raw and other values JSON, as the model was trained to write them."""

    def __init__(self, tool: Tool, lark: Definitions, version: ChatVersion) -> None:
        self._strict, self._lark, self._tag = tool.strict, lark, version.parameter_tag
        self._document = SchemaDocument(tool.parameters)
        self._strings = RawStrings(self._document, lark.terminal)
        self._values = JsonValues(self._document, lark, lenient=not tool.strict)

    def rule(self) -> str:
        branches = self._document.exclusive_branches(self._document.root, {"object"})
        objects = [branch for branch in branches if all("object" in types(part) for part in branch)]
        if not objects:
            raise GrammarError("it allows no object")
        if not (rules := list(filter(None, map(self._object, objects)))):
            raise GrammarError("it allows no value for a parameter that it requires")
        return self._lark.rule(" | ".join(rules))

    def _object(self, branch: Branch) -> str | None:
        if found := beyond_rules(branch) or next((n for part in branch for n in ("enum", "const") if n in part), None):
            raise GrammarError(f"it has `{found}` at the top" + ", whose options may overlap" * (found == "oneOf"))
        # Only a strict tool must take every valid call. Another is not invited to invent parameters.
        lists_any = any(part.get("properties") or part.get("required") for part in branch)
        names_others = any("additionalProperties" in part or "patternProperties" in part for part in branch)
        unlisted = "NAME" if self._strict or names_others or not lists_any else None
        return self._values.members(branch, self._parameter, Keys(_name, unlisted, raw))

    def _parameter(self, name: str, schemas: list[Any]) -> str | None:
        """`name` is a terminal, and the value must match all of `schemas`. None if no value can."""
        forms = []
        if strings := self._strings.terminal({"allOf": schemas}):
            forms.append("AS_STRING " + ("ANY_STRING" if strings == ANY else self._lark.terminal(f'{strings} "</"')))
        if others := self._values.rule(schemas, TYPES - {"string"}):
            forms.append(f'AS_JSON {others} "</"')
        if not forms:
            return None
        opening = self._lark.terminal(rf'"{self._tag} name=\"" {name} "\""')
        return self._lark.rule(f'"<" dsml {opening} ({" | ".join(forms)}) end_parameter')


def _name(name: str) -> str:
    if not name or '"' in name or "\n" in name:
        raise GrammarError(f"a call cannot spell the parameter name {name[:100]!r}")
    return literal(name)

"""Reading DSML, the markup of tool calls, and recovering from a model's slips where they leave no doubt."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from sgl_engram.chat.conversation import Tool, ToolCall
from sgl_engram.grammar.errors import GrammarError
from sgl_engram.grammar.schema import TYPES, SchemaDocument, keyword, type_of

DSML = "｜DSML｜"
GROUNDING = tuple(f"<｜{slash}{name}｜>" for name in ("ref", "box", "point", "polygon") for slash in ("", "/"))

_ATTRIBUTE = re.compile(r"""\b(\w++) *+= *(?:"([^"]*)"|'([^']*)'|([^\s"'/>]+))""")
_TAG = re.compile(r" *(\w*)(.*?)(/?)[>\n]?", re.DOTALL)
_MAX_EXPANDED_SCHEMAS = 1000  # a reply is parsed on the event loop
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Markers(NamedTuple):
    think: int
    end_think: int
    dsml: int
    grounding: Mapping[int, str]  # id -> spelling


@dataclass(frozen=True)
class Tag:
    text: str  # as it was written
    name: str = ""  # calls, invoke or parameter; empty for anything else, such as the DSML token alone
    closes: bool = False
    self_closed: bool = False
    attributes: Mapping[str, str] = field(default_factory=dict)


class Lexer:
    """Cuts a reply into text and tags. Only the DSML token begins a tag, so a spelling of it is text."""

    def __init__(self) -> None:
        self.bracket = ""  # "<" or "</", held back since the DSML token may follow
        self._tag: list[str] | None = None  # what has followed that token
        self._quoted = False

    def text(self, text: str) -> list[str | Tag]:
        pieces: list[str | Tag] = []
        if self._tag is not None:
            for at, character in enumerate(text):
                self._quoted ^= character == '"'
                if character == "\n" or (character == ">" and not self._quoted):
                    self._tag.append(text[: at + 1])
                    pieces, text = self.end_tag(), text[at + 1 :]
                    break
            else:
                self._tag.append(text)
                return []
        text = self.bracket + text
        self.bracket = "<" if text.endswith("<") else "</" if text.endswith("</") else ""
        return [*pieces, sure] if (sure := text.removesuffix(self.bracket)) else pieces

    def dsml(self) -> list[str | Tag]:
        pieces = []
        if self._tag is not None:  # the tag before this one lacks its ">"
            head, bracket, slash = (text := "".join(self._tag)).rpartition("<")
            bracket = bracket + slash if bracket and slash in ("", "/") else ""
            self._tag = [head if bracket else text]
            pieces, self.bracket = self.end_tag(), bracket
        if not self.bracket:
            return [*pieces, Tag(DSML)]
        self._tag, self._quoted = [], False
        return pieces

    def end_tag(self, is_cut: bool = False) -> list[str | Tag]:
        """The tag in progress, if any. What turns out to be prose after a stray token is returned as text."""
        if self._tag is None:
            return []
        bracket, body, self.bracket, self._tag = self.bracket, "".join(self._tag), "", None
        match = _TAG.fullmatch(body)
        assert match
        word, rest, slash = match.groups()
        name = "calls" if word.endswith("calls") else word if word in ("invoke", "parameter") else ""
        if not is_cut and (_ATTRIBUTE.sub("", rest).strip() or not (name or body.endswith(">"))):
            return [Tag(bracket + DSML), body]
        attributes = {key: "".join(values) for key, *values in _ATTRIBUTE.findall(rest)}
        if is_cut and not (name == "invoke" and bracket == "<"):
            return [Tag(bracket + DSML + body)]
        return [Tag(bracket + DSML + body, name, bracket == "</", bool(slash) and not is_cut, attributes)]


@dataclass
class _Call:
    name: str
    is_damaged: bool = False
    is_self_closed: bool = False  # it ends at whatever comes next, unless that is a parameter
    arguments: dict[str, str] = field(default_factory=dict)  # values as JSON
    parameter: Tag | None = None  # the one that is open
    value: list[str] = field(default_factory=list)


class CallReader:
    """Turns text and tags into calls. With no `tools`, every call is dropped."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.calls: list[ToolCall] = []
        self.dropped = 0
        self.prose: list[str] = []  # text that belongs to no parameter
        self.has_begun = False  # whether any call has been attempted
        self.has_ended = False  # whether the wrapper has closed after that
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self._call: _Call | None = None

    @property
    def is_clean(self) -> bool:
        """Whether it has read nothing but sound calls, and perhaps the start of one."""
        return not (self.dropped or self.prose or (self._call and self._call.is_damaged))

    @property
    def in_value(self) -> bool:
        return bool(self._call and self._call.parameter)

    def read(self, piece: str | Tag) -> None:
        if self._call and self._call.is_self_closed:
            if isinstance(piece, Tag) and piece.name == "parameter" and not piece.closes:
                self._call.is_self_closed = False
            elif isinstance(piece, Tag) or piece.strip():
                self._end_call()
        call = self._call
        if isinstance(piece, str):
            if call and call.parameter:
                call.value.append(piece)
            elif self.prose or piece.strip():
                self.prose.append(piece)
                if call and piece.strip():
                    call.is_damaged = True
        elif piece.closes:
            self._close(piece.name)
        elif piece.name == "parameter":
            call = self._call = call or self._begin("")
            self._end_parameter(is_closed=False)
            call.parameter = piece
            if piece.self_closed:
                call.value.append(piece.attributes.get("value", ""))
                self._end_parameter(is_closed=True)
        elif piece.name:
            if call and call.parameter:  # this tag may be part of the value
                call.is_damaged = True
            self._end_call()
            if piece.name == "invoke":
                self._open_call(piece)
        elif call:
            call.is_damaged = True

    def finish(self, is_complete: bool) -> None:
        """A call left open counts only if the model chose to stop, and had given all that the tool requires."""
        if call := self._call:
            if call.parameter and not call.name:  # a stray tag, and the answer after it
                self.prose, self._call = self.prose + call.value, None
                return
            if not call.is_self_closed:
                call.is_damaged |= not is_complete or call.parameter is not None or self._lacks_arguments(call)
            self._end_call()

    def _begin(self, name: str) -> _Call:
        self.has_begun = True
        return _Call(name, is_damaged=not (name and self._schemas))

    def _open_call(self, tag: Tag) -> None:
        """An attribute that is named after one of the tool's parameters is that argument."""
        call = self._call = self._begin(tag.attributes.get("name", ""))
        for name, text in tag.attributes.items():
            if name != "name" and self._allowed_types(call.name, name) is not None:
                call.parameter, call.value = Tag("", attributes={"name": name}), [text]
                self._end_parameter(is_closed=True)
        call.is_self_closed = tag.self_closed

    def _close(self, name: str) -> None:
        if name in ("invoke", "calls"):
            self._end_call()
            self.has_ended |= name == "calls" and self.has_begun
        elif self._call:  # whatever else closes, it can only be a parameter
            self._call.is_damaged |= self._call.parameter is None
            self._end_parameter(is_closed=True)

    def _end_parameter(self, is_closed: bool) -> None:
        if not (call := self._call) or not (tag := call.parameter):
            return
        text, name = "".join(call.value), tag.attributes.get("name", "")
        call.parameter, call.value = None, []
        value = self._json(text if is_closed else text.removesuffix("\n"), tag, call)
        if name and value is not None:
            call.arguments[name] = value
        else:
            call.is_damaged = True

    def _end_call(self) -> None:
        self._end_parameter(is_closed=False)
        call, self._call = self._call, None
        if call and call.is_damaged:
            self.dropped += 1
        elif call:
            members = ", ".join(f"{_quoted(key)}: {value}" for key, value in call.arguments.items())
            # DeepSeek's converter sorts past calls by id, and a changed order would miss the prefix cache.
            call_id = f"call_{len(self.calls):04x}{uuid.uuid4().hex[:20]}"
            self.calls.append(ToolCall(call_id, call.name, f"{{{members}}}"))

    def _json(self, text: str, tag: Tag, call: _Call) -> str | None:
        """A parameter's value. The schema settles what the `string` attribute does not."""
        marked, word = tag.attributes.get("string", "").lower(), text.strip()
        if marked == "true":
            return _quoted(text)
        if marked == "false" and _json_type(word):
            return word
        allowed = self._allowed_types(call.name, tag.attributes.get("name", "")) or TYPES
        spelled = _PYTHON_WORDS.get(word, word) if marked == "false" or "string" not in allowed else word
        if _json_type(spelled) in allowed - {"string"}:
            return spelled
        is_broken_json = word.startswith(("{", "[", '"')) or word.lstrip("-") in ("", "NaN", "Infinity")
        return None if marked == "false" and is_broken_json else _quoted(text)

    def _allowed_types(self, tool: str, parameter: str) -> Set[str] | None:
        """None if the tool is not known to have this parameter."""
        document = SchemaDocument(self._schemas.get(tool, {}), _MAX_EXPANDED_SCHEMAS)
        try:
            parts = [part for branch in document.branches(document.root) for part in branch]
            schemas = [own[parameter] for part in parts if parameter in (own := keyword(part, "properties", dict, {}))]
            return document.allowed_types({"anyOf": schemas}) if schemas else None
        except (GrammarError, RecursionError):
            return None

    def _lacks_arguments(self, call: _Call) -> bool:
        document = SchemaDocument(self._schemas.get(call.name, {}), _MAX_EXPANDED_SCHEMAS)
        try:
            return not any(
                all(str(name) in call.arguments for part in branch for name in keyword(part, "required", list, []))
                for branch in document.branches(document.root)
            )
        except (GrammarError, RecursionError):
            return True


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_type(text: str) -> str | None:
    try:
        return type_of(msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError):
        return None

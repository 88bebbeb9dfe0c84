"""Taking a reply apart into reasoning, text and tool calls.

On well-formed replies this agrees with deepseek-recipe's parser. That one reads characters, so it mistakes a quoted
marker for a real one, and it copies damaged markup into arguments. This one reads token ids, and checks each call.
"""

import json
import re
import uuid
from typing import NamedTuple

import msgspec

from sgl_engram.chat.conversation import Reasoning, ReplyPart, ToolCall
from sgl_engram.chat.template import ReplyStyle

DSML = "｜DSML｜"
MARK = "\ud800"  # stands for the DSML token in collected markup; no decoded text can hold it

NAME = rf'"([^"\n{MARK}]+)"'
PARAMETER = re.compile(rf'<{MARK} parameter name={NAME} string="(true|false)">([^{MARK}]*)</{MARK} parameter>\s*')
CALL_START = re.compile(rf"{MARK} invoke name={NAME}>\s*")
CALL_END = f"</{MARK} invoke>"
WRAPPER = re.compile(rf"</?{MARK} calls>")
CALLS_END = f"</{MARK} calls>"


class Markers(NamedTuple):
    think: int
    end_think: int
    dsml: int


class DsmlParser:
    """A reply is prose, and then markup from its first tag on. Reasoning is prose that ends with a marker."""

    def __init__(self, markers: Markers, style: ReplyStyle) -> None:
        self.dropped_calls = 0
        self._markers = markers
        self._style = style
        self._reasoning = style.reasoning
        self._leading = not style.verbatim  # whether newlines are still being skipped
        self._held = ""  # the end of the prose, if it may turn out to lead into a marker
        self._markup: list[str] = []

    def feed(self, token: int, text: str) -> list[ReplyPart]:
        if token not in self._markers:
            return self._take(text)
        # A marker may have ended a broken character, whose replacement then comes with it.
        parts = self._take("\ufffd" * text.count("\ufffd"))
        if token == self._markers.dsml:
            self._take_mark()
        elif token == self._markers.end_think and self._reasoning:
            parts += self._end_reasoning()
        elif self._markup:
            self._markup.append(text.lstrip("\ufffd"))  # an argument may well speak of <think>
        return parts

    def finish(self, text: str) -> list[ReplyPart]:
        parts = self._take(text)
        if not self._markup:
            cut_tag = self._style.calls and self._held.endswith("<")
            return parts if cut_tag else parts + self._prose(self._held)
        # Calls inside reasoning that never ended are all that the reply has, so they count.
        return parts + self._calls("".join(self._markup).partition(CALLS_END)[0])

    def _take(self, text: str) -> list[ReplyPart]:
        if self._markup:
            return self._take_markup(text)
        if self._leading:
            text = text.lstrip("\n")
            self._leading = not text
        text = self._held + text
        sure = text.removesuffix("<") if text.endswith("<") else text.removesuffix("</")
        sure = sure.rstrip("\n")
        self._held = text[len(sure) :]
        return self._prose(sure)

    def _prose(self, text: str) -> list[ReplyPart]:
        if not text:
            return []
        return [Reasoning(text) if self._reasoning and self._style.separate_reasoning else text]

    def _take_mark(self) -> None:
        """Outside a tag, the token means nothing and is left out."""
        if self._markup:
            self._markup.append(MARK)
        elif self._held.endswith(("<", "</")):
            self._markup, self._held = [self._held, MARK], ""

    def _take_markup(self, text: str) -> list[ReplyPart]:
        if self._markup[0] == CALLS_END or not text:  # whatever follows the calls is the model's imagination
            return []
        self._markup.append(text)
        # Every piece has a character, so this much has any tag that `text` completes.
        tail = "".join(self._markup[-len(CALL_END) :])
        if self._reasoning or (CALL_END not in tail and CALLS_END not in tail):
            return []
        markup, closed, _ = "".join(self._markup).partition(CALLS_END)
        if closed:
            self._markup = [CALLS_END]
            return self._calls(markup)
        whole, _, rest = markup.rpartition(CALL_END)
        self._markup = [rest or "\n"]
        return self._calls(whole + CALL_END)

    def _end_reasoning(self) -> list[ReplyPart]:
        """Markup inside reasoning that does end was only thought about."""
        rest = ("".join(self._markup).replace(MARK, DSML) + self._held).rstrip("\n")
        if not self._style.separate_reasoning:
            rest = rest.replace(DSML, "") + "</think>"
        parts = self._prose(rest)
        self._reasoning, self._leading, self._held, self._markup = False, not self._style.verbatim, "", []
        return parts

    def _calls(self, markup: str) -> list[ReplyPart]:
        """The whole calls in `markup`. The others are counted."""
        calls: list[ReplyPart] = []
        for stretch in re.split(rf"<(?={MARK} invoke)", WRAPPER.sub("", markup)):
            body, closed, after = stretch.partition(CALL_END)
            if self._style.calls and closed and (call := _read_call(body)):
                calls.append(call)
                self.dropped_calls += MARK in after
            else:
                self.dropped_calls += MARK in stretch
        return calls


def _read_call(body: str) -> ToolCall | None:
    if not (match := CALL_START.match(body)):
        return None
    name, arguments = match[1], {}
    while match.end() < len(body):
        if not (match := PARAMETER.match(body, match.end())):
            return None
        key, is_string, value = match.groups()
        if is_string == "false" and not _is_json(value):
            return None
        arguments[key] = _quoted(value) if is_string == "true" else value.strip()
    members = ", ".join(f"{_quoted(key)}: {value}" for key, value in arguments.items())
    return ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, f"{{{members}}}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True

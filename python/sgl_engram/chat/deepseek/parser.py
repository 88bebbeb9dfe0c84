"""Taking a reply apart into reasoning, text and tool calls.

On well-formed replies this agrees with deepseek-recipe's parser. That one reads characters, so it mistakes a quoted
marker for a real one, and it copies damaged markup into arguments. This one reads token ids, and checks each call.
"""

from sgl_engram.chat.conversation import Reasoning, ReplyPart, ToolCall
from sgl_engram.chat.deepseek.markup import DSML, CallReader, Lexer, Markers, Tag
from sgl_engram.chat.template import ReplyStyle


class DsmlParser:
    """Markup in the reasoning is only thought about, unless the reasoning ends with it and it is whole calls."""

    def __init__(self, markers: Markers, style: ReplyStyle) -> None:
        self._markers = markers
        self._style = style
        self._lexer = Lexer()
        self._reader = CallReader(style.rules.tools)
        self._sent_calls = 0
        self._reasoning = style.reasoning
        self._leading = not style.verbatim  # whether newlines are still being skipped
        self._newlines = ""  # held back, since those before a tag or the end of reasoning are left out
        self._thought: list[str] = []  # the markup at the end of the reasoning so far, as it was written
        self._undecided = False  # whether the reasoning has ended with calls, and nothing has followed yet
        self._early_calls: list[ToolCall] = []  # from the reasoning; calls in the answer replace them

    @property
    def dropped_calls(self) -> int:
        return self._reader.dropped

    def feed(self, token: int, text: str) -> list[ReplyPart]:
        markers = self._markers
        if token not in (markers.think, markers.end_think, markers.dsml) and token not in markers.grounding:
            return self._read(self._lexer.text(text))
        # A marker may have ended a broken character, whose replacement then comes with it.
        parts = self._read(self._lexer.text("\ufffd" * text.count("\ufffd")))
        if token == markers.dsml:
            return parts + self._read(self._lexer.dsml())
        if token == markers.end_think and self._reasoning and not self._undecided:
            parts += self._flush(is_complete=True)
            self._undecided = self._ends_with_calls(is_complete=True)
            return parts if self._undecided else parts + self._end_reasoning(keeps_calls=False)
        if token in markers.grounding:  # special in the published tokenizer, so `text` lacks it
            return parts + self._read(self._lexer.text(markers.grounding[token]))
        if self._reader.in_value:  # an argument may well speak of <think>
            return parts + self._read(self._lexer.text("<think>" if token == markers.think else "</think>"))
        return parts

    def finish(self, text: str, is_complete: bool) -> list[ReplyPart]:
        parts = self._read(self._lexer.text(text)) + self._flush(is_complete)
        if self._reasoning:
            if not (self._undecided or self._ends_with_calls(is_complete)):
                return parts + self._release_thought() + self._part(self._newlines)
            calls: list[ReplyPart] = [*self._reader.calls]
            return parts + (self._end_reasoning(keeps_calls=True) if self._undecided else []) + calls
        self._reader.finish(is_complete)
        if self._reader.calls:
            return parts + self._new_calls()
        if is_complete and self._reader.prose:
            parts += self._prose("".join(self._reader.prose))
        has_calls = self._reader.has_begun or self._early_calls
        return [*parts, *self._part("" if has_calls else self._newlines), *self._early_calls]

    def _flush(self, is_complete: bool) -> list[ReplyPart]:
        """What the lexer holds. A bracket that a length limit leaves at the start of a line was to open a call."""
        parts = self._read(self._lexer.end_tag(is_cut=not is_complete))
        bracket, self._lexer.bracket = self._lexer.bracket, ""
        opens_call = self._style.rules.tools and (self._newlines or self._leading or self._reader.has_begun)
        return parts + self._read([bracket]) if bracket and (is_complete or not opens_call) else parts

    def _read(self, pieces: list[str | Tag]) -> list[ReplyPart]:
        parts: list[ReplyPart] = []
        for piece in pieces:
            if self._undecided:
                if isinstance(piece, str) and not piece.strip():
                    continue
                # Calls without their wrapper, followed by an answer, were only mentioned.
                keeps_calls = isinstance(piece, str) and self._reader.has_ended
                self._early_calls = self._reader.calls if keeps_calls else []
                parts += self._end_reasoning(keeps_calls)
            parts += self._read_reasoning(piece) if self._reasoning else self._read_answer(piece)
        return parts

    def _read_reasoning(self, piece: str | Tag) -> list[ReplyPart]:
        if isinstance(piece, str) and not self._thought:
            return self._prose(piece)
        self._thought.append(piece if isinstance(piece, str) else piece.text)
        self._reader.read(piece)
        return [] if self._reader.is_clean else self._release_thought()

    def _read_answer(self, piece: str | Tag) -> list[ReplyPart]:
        if isinstance(piece, str) and not self._reader.has_begun:
            return self._prose(piece)
        if not self._reader.has_ended:  # whatever follows the calls is the model's imagination
            self._reader.read(piece)
        return self._new_calls()

    def _new_calls(self) -> list[ReplyPart]:
        calls: list[ReplyPart] = [*self._reader.calls[self._sent_calls :]]
        self._sent_calls += len(calls)
        return calls

    def _ends_with_calls(self, is_complete: bool) -> bool:
        """No grammar binds the reasoning, so its calls count only where one would have had nothing to enforce."""
        self._reader.finish(is_complete)
        rules, calls = self._style.rules, self._reader.calls
        strict = {tool.name for tool in rules.tools if tool.strict}
        is_bound = rules.required or (len(calls) > 1 and not rules.parallel) or any(c.name in strict for c in calls)
        return bool(calls) and not is_bound and (self._reader.is_clean or not is_complete)

    def _release_thought(self) -> list[ReplyPart]:
        text, self._thought = "".join(self._thought), []
        self._reader = CallReader(self._style.rules.tools)
        return self._prose(text if self._style.separate_reasoning else text.replace(DSML, ""))

    def _end_reasoning(self, keeps_calls: bool) -> list[ReplyPart]:
        if keeps_calls:
            self._thought = []
        parts = self._release_thought() + self._part("" if self._style.separate_reasoning else "</think>")
        self._reasoning = self._undecided = False
        self._leading, self._newlines = not self._style.verbatim, ""
        return parts

    def _prose(self, text: str) -> list[ReplyPart]:
        if self._leading:
            text = text.lstrip("\n")
            self._leading = not text
        text = self._newlines + text
        sure = text.rstrip("\n")
        self._newlines = text[len(sure) :]
        return self._part(sure)

    def _part(self, text: str) -> list[ReplyPart]:
        if not text:
            return []
        return [Reasoning(text) if self._reasoning and self._style.separate_reasoning else text]

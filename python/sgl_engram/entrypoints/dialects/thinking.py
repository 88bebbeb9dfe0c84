"""The thinking switch, effort and budget. Every protocol takes every spelling, since clients mix them."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from sgl_engram.chat.conversation import CallRules, Conversation, Message
from sgl_engram.configs.reasoning_effort import parse_effort
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.dialects.fields import AnswerFormat, first_given, one_of, only_offered
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.requests import checked

Budget = Annotated[int, Meta(ge=0, lt=2**31)] | None
Effort = str | int | float | None


class Thinking(NamedTuple):
    on: bool | None  # None if neither the request nor the server sets it
    effort: str | int
    budget: int | None
    options: dict[str, Any]  # the rest of `chat_template_kwargs`

    def conversation(
        self, messages: Iterable[Message], rules: CallRules, answer: AnswerFormat, continues: bool = False
    ) -> Conversation:
        shown = tuple(only_offered(messages, rules))
        return Conversation(shown, rules.tools, self.on, self.effort, answer, continues, self.options)


class _TemplateOptions(Struct, frozen=True):
    thinking: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Effort = None
    thinking_budget: Budget = None


class _Switch(Struct):
    type: str
    budget_tokens: Budget = None


class _EffortHolder(Struct, frozen=True):
    effort: Effort = None


class _Reasoning(_EffortHolder, frozen=True):
    enabled: bool | None = None
    max_tokens: Budget = None


class ThinkingFields(Struct):
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    thinking: _Switch | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Effort = None
    reasoning: _Reasoning = _Reasoning()
    output_config: _EffortHolder = _EffortHolder()
    thinking_budget: Budget = None
    thinking_token_budget: Budget = None
    max_thinking_tokens: Budget = None


THINKING_FIELDS = ThinkingFields.__struct_fields__


def read_thinking(fields: Mapping[str, Any], args: ServerArgs) -> Thinking:
    given = checked(fields, ThinkingFields)
    options, switch = given.chat_template_kwargs, given.thinking
    server_options = args.chat_template_defaults
    defaults = checked(server_options, _TemplateOptions)
    efforts = options.reasoning_effort, given.reasoning_effort, given.reasoning.effort, given.output_config.effort
    asked = first_given(*(effort for effort in efforts if effort != ""))
    try:
        effort = None if asked is None else parse_effort(asked)
        default_effort = None if defaults.reasoning_effort is None else parse_effort(defaults.reasoning_effort)
    except ValueError as error:
        raise RequestError(
            f"The reasoning effort cannot be {str(asked or defaults.reasoning_effort)[:100]!r}: {error}."
        ) from None
    budget = first_given(
        options.thinking_budget,
        switch.budget_tokens if switch else None,
        given.thinking_budget,
        given.thinking_token_budget,
        given.max_thinking_tokens,
        given.reasoning.max_tokens,
    )
    on = first_given(
        options.thinking,
        options.enable_thinking,
        one_of("thinking.type", switch.type, ("enabled", "adaptive", "disabled")) != "disabled" if switch else None,
        given.enable_thinking,
        given.reasoning.enabled,
        None if effort is None else effort != "none",
        bool(budget) or None,
        defaults.thinking,
        defaults.enable_thinking,
        None if default_effort is None else default_effort != "none",
        args.default_thinking or None,
    )
    if effort is None or effort == "none":
        effort = parse_effort(args.default_reasoning_effort if default_effort in (None, "none") else default_effort)
    named = [*server_options.items(), *(fields.get("chat_template_kwargs") or {}).items()]
    others = {name: value for name, value in named if name not in options.__struct_fields__ and value is not None}
    return Thinking(on, effort, first_given(budget, defaults.thinking_budget), others)

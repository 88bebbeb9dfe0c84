"""Request fields that several protocols share."""

import json
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from msgspec import Meta, Struct
from msgspec.structs import replace

from sgl_engram.chat.conversation import CallRules, ImagePart, Message, Schema, Tool
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.requests import (
    UNSUPPORTED_INPUTS,
    Count,
    Label,
    Prompt,
    SamplingOptions,
    Seed,
    checked,
    parse_prompt,
    refuse_unserved,
    refuse_unsupported,
)

T = TypeVar("T")
Word = TypeVar("Word", bound=str)

MAX_TOOLS = 1024
MessageList = Annotated[list[T], Meta(max_length=65536)]
ToolList = Annotated[list[T], Meta(max_length=MAX_TOOLS)]
AnswerFormat = Schema | Literal["json_object"] | None

# Fields that mean what they do in /generate.
SHARED_FIELDS = (
    "rid",
    "priority",
    "cache_salt",
    "extra_key",
    "return_routed_experts",
    "routed_experts_start_len",
    "routed_dp_rank",
    "data_parallel_rank",
)
# Other servers honour these, so ignoring them as unknown would change the answer unnoticed.
FOREIGN_SAMPLING = (
    "sampling_params",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "allowed_token_ids",
    "bad_words",
    "use_beam_search",
    "prompt_logprobs",
    "truncate_prompt_tokens",
    "include_stop_str_in_output",
)
NATIVE_LOGPROBS = ("top_logprobs_num", "token_ids_logprob")  # like `return_*` fields, they ask for data
MODES = ("auto", "none", "required")
TOOL_NAME = re.compile(r'[^"<>\s]{1,512}')
BILLING_LINE = re.compile(r"(?i:x-anthropic-billing-header).{0,4096}?(?=\n|You are|\Z)\s*")


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(Struct):
    schema: Schema | None = None


class Format(Struct):
    """Chat Completions wraps the schema in `json_schema`, and the other protocols do not."""

    type: str
    json_schema: NamedSchema | None = None
    schema: Schema | None = None
    regex: str | None = None


class RenamedSampling(Struct):
    max_completion_tokens: Count | None = None
    max_output_tokens: Count | None = None
    max_tokens: Count | None = None
    min_tokens: Count | None = None
    seed: Seed | None = None


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"
    name: str | None = None
    parallel: bool = True

    @classmethod
    def from_mode(cls, mode: str, parallel: bool) -> Self:
        return cls(one_of("tool_choice", mode or "auto", MODES), parallel=parallel)


def one_of(name: str, value: str, choices: Sequence[Word]) -> Word:
    """`value`, in any letter case, must be one of `choices`."""
    if (word := value.lower()) in choices:
        return cast(Word, word)
    raise RequestError(f"`{name}` cannot be {value[:100]!r}: this server takes {', '.join(choices)}.")


def required(name: str, value: T | None) -> T:
    if value is None:
        raise RequestError(f"`{name}` is missing.")
    return value


def first_given(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def answer_format(name: str, wanted: Format | None) -> AnswerFormat:
    kind = one_of(f"{name}.type", wanted.type, ("text", "json_object", "json_schema")) if wanted else "text"
    if wanted and kind == "json_schema":
        return required(f"{name}.schema", wanted.json_schema.schema if wanted.json_schema else wanted.schema)
    return "json_object" if kind == "json_object" else None


def sampling_options(fields: Mapping[str, Any], answer: AnswerFormat, **overrides: Any) -> SamplingOptions:
    """From the names of `sampling_params` at the top level, and what a protocol calls otherwise."""
    refuse_unsupported(fields, FOREIGN_SAMPLING)
    renamed = checked(fields, RenamedSampling)
    limit = first_given(renamed.max_completion_tokens, renamed.max_output_tokens, renamed.max_tokens)
    overrides |= {"max_new_tokens": limit, "min_new_tokens": renamed.min_tokens, "sampling_seed": renamed.seed}
    sampling = {name: fields.get(name) for name in SamplingOptions.__struct_fields__}
    if answer is not None:
        if sampling["json_schema"] is not None:
            raise RequestError("Give either `json_schema` or a response format, not both.")
        sampling["json_schema"] = {"type": "object"} if answer == "json_object" else answer
    return checked(sampling | {name: value for name, value in overrides.items() if value is not None}, SamplingOptions)


def chat_prompt(
    fields: Mapping[str, Any], rid_prefix: str, options: SamplingOptions, served: Sequence[str] = (), **extras: Any
) -> Prompt:
    """`served` names the protocol's own fields."""
    refuse_unserved(fields, (*SHARED_FIELDS, "input_ids", *served))
    refuse_unsupported(fields, (name for name in NATIVE_LOGPROBS if name not in served))
    refuse_unsupported(fields, (*UNSUPPORTED_INPUTS, "image_data", "chat_template"))
    shared = {name: fields.get(name) for name in (*SHARED_FIELDS, "input_ids")}
    rid = shared["rid"] or rid_prefix + uuid.uuid4().hex
    prompt = parse_prompt(shared | extras | {"rid": rid, "sampling_params": options})
    if options.return_top_p_token_ids and not fields.get("return_meta_info"):
        raise RequestError("`return_top_p_token_ids` needs /generate, or chat completions with `return_meta_info`.")
    if options.n > 1 and prompt.return_routed_experts:
        raise RequestError("A reply has room for the routed experts of one choice only. Use /generate for more.")
    return prompt


def single_sample(options: SamplingOptions) -> SamplingOptions:
    if options.n > 1:
        raise RequestError("This protocol has room for one reply, so `n` must be 1.")
    return options


def image_part(name: str, source: str | None, upload: Label | None) -> ImagePart:
    if not source and not upload:
        raise RequestError(f"`{name}` has neither an image nor a `uuid`.")
    return ImagePart(source or None, upload or None)


def call_arguments(arguments: Any) -> str:
    """A past call's arguments as JSON text. Clients write none as null or as an empty string."""
    try:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    except RecursionError:
        raise RequestError("The arguments of a past call are nested too deeply.") from None
    return "{}" if arguments is None or not text or text.isspace() else text


def without_billing_line(parts: tuple[str | ImagePart, ...]) -> tuple[str | ImagePart, ...]:
    """Claude Code begins its system prompt with a line that changes in every request, and so defeats the cache."""
    match parts:
        case (str(first), *others) if line := BILLING_LINE.match(first):
            return (first[line.end() :], *others) if line.end() < len(first) else tuple(others)
    return parts


def only_offered(messages: Iterable[Message], rules: CallRules) -> Iterator[Message]:
    """A message shows only the tools that `tool_choice` leaves, and goes if it has nothing else to say."""
    offered = {tool.name for tool in rules.tools}
    for message in messages:
        if not message.tools:
            yield message
        elif (tools := tuple(tool for tool in message.tools if tool.name in offered)) or any(message.parts):
            yield replace(message, tools=tools)


def call_rules(tools: Sequence[Tool], choice: ToolChoice) -> CallRules:
    """Its tools are also the ones that the prompt shows."""
    names: set[str] = set()
    for tool in tools:
        if not TOOL_NAME.fullmatch(tool.name):
            raise RequestError(
                f"A tool cannot be named {tool.name[:100]!r}: use up to 512 characters, and no spaces, quotes or <>."
            )
        if tool.name in names:
            raise RequestError(f"Two tools are named {tool.name}.")
        names.add(tool.name)
    if choice.name is not None:
        if choice.name not in names:
            raise RequestError(f"`tool_choice` names {choice.name[:100]!r}, which is not among the `tools`.")
        return CallRules(tuple(tool for tool in tools if tool.name == choice.name), required=True, parallel=False)
    if choice.mode == "required" and not tools:
        raise RequestError("`tool_choice` demands a call, but there are no `tools`.")
    return CallRules(() if choice.mode == "none" else tuple(tools), choice.mode == "required", choice.parallel)

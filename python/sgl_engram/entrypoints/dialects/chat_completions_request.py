"""Reading a request of OpenAI's Chat Completions."""

from dataclasses import replace
from typing import Any, get_args

from msgspec import Struct

from sgl_engram.chat.conversation import ImagePart, Message, Role, Schema, Tool, ToolCall
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.dialects.fields import (
    SHARED_FIELDS,
    Format,
    MessageList,
    RenamedSampling,
    StreamOptions,
    ToolChoice,
    ToolList,
    answer_format,
    call_arguments,
    call_rules,
    chat_prompt,
    image_part,
    one_of,
    required,
    sampling_options,
    without_billing_line,
)
from sgl_engram.entrypoints.dialects.thinking import THINKING_FIELDS, read_thinking
from sgl_engram.frontend.chat_request import ChatRequest
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.requests import Label, SamplingOptions, TopLogprobs, checked

ROLES = get_args(Role)
# Fields of /generate whose results only `meta_info` has room for.
META_INFO_FIELDS = (
    "logprob_start_len",
    "token_ids_logprob",
    "return_text_in_logprobs",
    "return_sampling_mask",
    "sampling_logprobs_mode",
)


class ImageUrl(Struct):
    url: str | None = None


class File(Struct):
    file_data: str | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    file_data: str | None = None  # as DeepSeek has it
    file: File | None = None  # as OpenAI has it
    uuid: Label | None = None


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    arguments: str | dict[str, Any] | None = None


class ToolEntry(Struct):
    """A tool, a past call or a named choice."""

    type: str | None = None
    function: Function | None = None
    id: str | None = None


class ChatMessage(Struct):
    role: str
    content: str | list[ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: ToolList[ToolEntry] | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None


class ChatCompletionRequest(Struct):
    messages: MessageList[ChatMessage] = []
    tools: ToolList[ToolEntry] = []
    tool_choice: str | ToolEntry = "auto"
    parallel_tool_calls: bool = True
    response_format: Format | None = None
    logprobs: bool = False
    return_logprob: bool = False  # /generate's name for `logprobs`
    top_logprobs: TopLogprobs = 0
    stream: bool = False
    stream_options: StreamOptions | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    separate_reasoning: bool = True
    return_token_ids: bool = False
    return_prompt_token_ids: bool = False
    return_meta_info: bool = False


FIELDS = {
    *ChatCompletionRequest.__struct_fields__,
    *SamplingOptions.__struct_fields__,
    *RenamedSampling.__struct_fields__,
    *SHARED_FIELDS,
    *THINKING_FIELDS,
    *META_INFO_FIELDS,
    *("input_ids", "model", "user"),
}


def read_chat_completion(fields: Json, args: ServerArgs) -> tuple[ChatRequest, ChatCompletionRequest]:
    request = checked(fields, ChatCompletionRequest)
    given = [name for name in META_INFO_FIELDS if fields.get(name) is not None and fields[name] is not False]
    if given and not request.return_meta_info:
        raise RequestError(f"`{given[0]}` needs `return_meta_info`.")
    messages = [_message(f"messages[{at}]", turn) for at, turn in enumerate(request.messages)]
    continues = request.continue_final_message or any(turn.prefix for turn in request.messages[-1:])
    if not continues and not request.add_generation_prompt:
        raise RequestError("`add_generation_prompt` can be false only with `continue_final_message`.")
    if not continues and messages and messages[-1].role == "assistant" and not messages[-1].calls:
        messages[-1] = Message("user", messages[-1].parts)
    rules = call_rules([_tool(f"tools[{at}]", tool) for at, tool in enumerate(request.tools)], _choice(request))
    wanted = request.response_format
    if wanted and wanted.type == "regex":
        if fields.get("regex"):
            raise RequestError("Give either `regex` or a response format, not both.")
        fields, wanted = fields | {"regex": required("response_format.regex", wanted.regex)}, None
    thinking, answer = read_thinking(fields, args), answer_format("response_format", wanted)
    prompt = chat_prompt(
        fields,
        "chatcmpl-",
        sampling_options(fields, answer),
        served=(*request.__struct_fields__, *THINKING_FIELDS, *META_INFO_FIELDS),
        return_logprob=request.logprobs or request.return_logprob or request.top_logprobs > 0,
        top_logprobs_num=request.top_logprobs,
        **{name: fields.get(name) for name in META_INFO_FIELDS},
    )
    conversation = replace(thinking.conversation(messages, rules, answer, continues), drops_empty_system=True)
    return ChatRequest(conversation, rules, prompt, thinking.budget, request.separate_reasoning), request


def _message(name: str, turn: ChatMessage) -> Message:
    role: Role = one_of(f"{name}.role", turn.role, ROLES)
    if isinstance(turn.content, list):
        parts = tuple(_part(f"{name}.content[{at}]", part) for at, part in enumerate(turn.content))
    else:
        parts = (turn.content or "",)
    if role != "assistant":
        if turn.tool_calls:
            raise RequestError(f"`{name}` has `tool_calls`, but is not an assistant's.")
        call_id = required(f"{name}.tool_call_id", turn.tool_call_id) if role == "tool" else None
        return Message(role, without_billing_line(parts) if role in ("system", "developer") else parts, call_id=call_id)
    calls = []
    for at, call in enumerate(turn.tool_calls or ()):
        function = _function(f"{name}.tool_calls[{at}]", call)
        call_id = required(f"{name}.tool_calls[{at}].id", call.id)
        calls.append(ToolCall(call_id, function.name, call_arguments(function.arguments)))
    return Message(role, parts, turn.reasoning_content or turn.reasoning or "", tuple(calls))


def _part(name: str, part: ContentPart) -> str | ImagePart:
    kind = one_of(f"{name}.type", part.type, ("text", "image_url", "refusal", "file"))
    if kind == "file":
        return image_part(
            name, required(f"{name}.file_data", part.file.file_data if part.file else part.file_data), part.uuid
        )
    if kind != "image_url":
        return required(f"{name}.text", part.refusal or part.text)
    return image_part(name, part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url, part.uuid)


def _function(name: str, entry: ToolEntry) -> Function:
    one_of(f"{name}.type", entry.type or "function", ("function",))
    return required(f"{name}.function", entry.function)


def _tool(name: str, entry: ToolEntry) -> Tool:
    function = _function(name, entry)
    return Tool(function.name, function.description or "", function.parameters or {}, bool(function.strict))


def _choice(request: ChatCompletionRequest) -> ToolChoice:
    if isinstance(request.tool_choice, ToolEntry):
        return ToolChoice(name=_function("tool_choice", request.tool_choice).name)
    return ToolChoice.from_mode(request.tool_choice, request.parallel_tool_calls)

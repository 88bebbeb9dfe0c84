"""Reading a request of OpenAI's Chat Completions."""

from typing import Any, get_args

from msgspec import Struct

from sgl_engram.chat.conversation import Conversation, ImagePart, Message, Role, Schema, Tool
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.dialects.fields import (
    SHARED_FIELDS,
    Format,
    RenamedSampling,
    StreamOptions,
    ToolChoice,
    Tools,
    Turns,
    answer_format,
    call_rules,
    chat_prompt,
    image_part,
    needed,
    one_of,
    past_call,
    sampling_options,
)
from sgl_engram.entrypoints.dialects.thinking import THINKING_FIELDS, read_thinking
from sgl_engram.frontend.chat_request import Chat
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.requests import Label, SamplingOptions, TopLogprobs, checked, refuse_unsupported

UNSUPPORTED = ("functions", "function_call", "audio", "web_search_options", "chat_template", "documents", "echo")
# Fields of /generate whose results only `meta_info` has room for.
META_INFO_FIELDS = ("logprob_start_len", "token_ids_logprob", "return_text_in_logprobs")


class ImageUrl(Struct):
    url: str | None = None


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    uuid: Label | None = None


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    arguments: str | dict[str, Any] | None = None


class FunctionHolder(Struct):
    """A tool, a past call or a named choice."""

    type: str | None = None
    function: Function | None = None
    id: str | None = None


class Turn(Struct):
    role: str
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Tools[FunctionHolder] | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None


class ChatCompletionRequest(Struct):
    messages: Turns[Turn] = []
    tools: Tools[FunctionHolder] = []
    tool_choice: str | FunctionHolder = "auto"
    parallel_tool_calls: bool = True
    response_format: Format | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    stream: bool = False
    stream_options: StreamOptions | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    separate_reasoning: bool = True
    return_token_ids: bool = False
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


def read_chat_completion(fields: Json, args: ServerArgs) -> tuple[Chat, ChatCompletionRequest]:
    refuse_unsupported(fields, UNSUPPORTED)
    request = checked(fields, ChatCompletionRequest)
    if not request.return_meta_info and (name := next((n for n in META_INFO_FIELDS if fields.get(n) is not None), "")):
        raise RequestError(f"`{name}` needs `return_meta_info`.")
    messages = [_message(f"messages[{at}]", turn) for at, turn in enumerate(request.messages)]
    continues = request.continue_final_message or any(turn.prefix for turn in request.messages[-1:])
    if not continues and not request.add_generation_prompt:
        raise RequestError("`add_generation_prompt` can be false only with `continue_final_message`.")
    if not continues and messages and messages[-1].role == "assistant" and not messages[-1].calls:
        messages[-1] = Message("user", messages[-1].parts)
    rules = call_rules([_tool(f"tools[{at}]", tool) for at, tool in enumerate(request.tools)], _choice(request))
    thinking, answer = read_thinking(fields, args), answer_format("response_format", request.response_format)
    prompt = chat_prompt(
        fields,
        "chatcmpl-",
        sampling_options(fields, answer),
        return_logprob=request.logprobs or request.top_logprobs > 0,
        top_logprobs_num=request.top_logprobs,
        **{name: fields.get(name) for name in META_INFO_FIELDS},
    )
    conversation = Conversation(
        tuple(messages), rules.tools, thinking.on, thinking.effort, answer, continues, thinking.options
    )
    return Chat(conversation, rules, prompt, thinking.budget, request.separate_reasoning), request


def _message(name: str, turn: Turn) -> Message:
    role: Role = one_of(f"{name}.role", turn.role, get_args(Role))
    if isinstance(turn.content, list):
        parts = tuple(_part(f"{name}.content[{at}]", part) for at, part in enumerate(turn.content))
    else:
        parts = (turn.content or "",)
    if role != "assistant":
        if turn.tool_calls:
            raise RequestError(f"`{name}` has `tool_calls`, but is not an assistant's.")
        call_id = needed(f"{name}.tool_call_id", turn.tool_call_id) if role == "tool" else ""
        return Message(role, parts, call_id=call_id)
    calls = []
    for at, call in enumerate(turn.tool_calls or ()):
        function = _function(f"{name}.tool_calls[{at}]", call)
        calls.append(past_call(needed(f"{name}.tool_calls[{at}].id", call.id), function.name, function.arguments))
    return Message(role, parts, turn.reasoning_content or turn.reasoning or "", tuple(calls))


def _part(name: str, part: Part) -> str | ImagePart:
    if one_of(f"{name}.type", part.type, ("text", "image_url", "refusal")) != "image_url":
        return needed(f"{name}.text", part.refusal or part.text)
    return image_part(name, part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url, part.uuid)


def _function(name: str, holder: FunctionHolder) -> Function:
    one_of(f"{name}.type", holder.type or "function", ("function",))
    return needed(f"{name}.function", holder.function)


def _tool(name: str, holder: FunctionHolder) -> Tool:
    function = _function(name, holder)
    return Tool(function.name, function.description or "", function.parameters or {}, bool(function.strict))


def _choice(request: ChatCompletionRequest) -> ToolChoice:
    if isinstance(request.tool_choice, FunctionHolder):
        return ToolChoice(name=_function("tool_choice", request.tool_choice).name)
    return ToolChoice.from_mode(request.tool_choice, request.parallel_tool_calls)

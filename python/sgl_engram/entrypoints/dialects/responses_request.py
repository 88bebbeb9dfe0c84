"""Reading a request of OpenAI's Responses."""

from typing import Any

from msgspec import Struct

from sgl_engram.chat.conversation import Conversation, ImagePart, Message, Role, Schema, Tool
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.dialects.fields import (
    Format,
    MessageList,
    ToolChoice,
    ToolList,
    answer_format,
    call_rules,
    chat_prompt,
    image_part,
    merge_assistant_runs,
    one_of,
    past_call,
    required,
    sampling_options,
    single_sample,
)
from sgl_engram.entrypoints.dialects.thinking import read_thinking
from sgl_engram.frontend.chat_request import ChatRequest
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.requests import Label, TopLogprobs, checked, refuse_unsupported

# All but the last need a server that stores things.
UNSUPPORTED = ("previous_response_id", "conversation", "background", "prompt", "response_format")
ROLES: tuple[Role, ...] = ("user", "assistant", "system", "developer")
TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class InputPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    uuid: Label | None = None


class InputItem(Struct):
    type: str | None = None
    role: str | None = None
    content: str | list[InputPart] | None = None
    summary: list[InputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    output: str | list[InputPart] | None = None


class ResponsesTool(Struct):
    """A tool or a named choice."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class TextOptions(Struct, frozen=True):
    format: Format | None = None


class ResponsesRequest(Struct):
    input: str | MessageList[InputItem] = []
    instructions: str = ""
    tools: ToolList[ResponsesTool] = []
    tool_choice: str | ResponsesTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    top_logprobs: TopLogprobs = 0
    include: list[str] = []
    stream: bool = False


def read_response(fields: Json, args: ServerArgs) -> tuple[ChatRequest, ResponsesRequest]:
    refuse_unsupported(fields, UNSUPPORTED)
    request = checked(fields, ResponsesRequest)
    messages = [Message("system", (request.instructions,))] if request.instructions else []
    items = [InputItem(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    messages += merge_assistant_runs(_message(f"input[{at}]", item) for at, item in enumerate(items))
    rules = call_rules([_tool(f"tools[{at}]", tool) for at, tool in enumerate(request.tools)], _choice(request))
    thinking, answer = read_thinking(fields, args), answer_format("text.format", request.text.format)
    prompt = chat_prompt(
        fields,
        "resp_",
        single_sample(sampling_options(fields, answer)),
        return_logprob=request.top_logprobs > 0 or "message.output_text.logprobs" in request.include,
        top_logprobs_num=request.top_logprobs,
    )
    conversation = Conversation(
        tuple(messages), rules.tools, thinking.on, thinking.effort, answer, options=thinking.options
    )
    return ChatRequest(conversation, rules, prompt, thinking.budget), request


def _message(name: str, item: InputItem) -> Message:
    kinds = ("message", "reasoning", "function_call", "function_call_output")
    match one_of(f"{name}.type", item.type or "message", kinds):
        case "message":
            role = one_of(f"{name}.role", required(f"{name}.role", item.role), ROLES)
            return Message(role, _parts(f"{name}.content", item.content))
        case "reasoning":
            parts = _parts(f"{name}.content", item.content) or _parts(f"{name}.summary", item.summary)
            return Message("assistant", reasoning="\n\n".join(part for part in parts if isinstance(part, str)))
        case "function_call":
            call = past_call(
                required(f"{name}.call_id", item.call_id), required(f"{name}.name", item.name), item.arguments
            )
            return Message("assistant", calls=(call,))
        case _:
            call_id = required(f"{name}.call_id", item.call_id)
            return Message("tool", _parts(f"{name}.output", item.output), call_id=call_id)


def _parts(name: str, content: str | list[InputPart] | None) -> tuple[str | ImagePart, ...]:
    if isinstance(content, list):
        return tuple(_part(f"{name}[{at}]", part) for at, part in enumerate(content))
    return (content,) if content else ()


def _part(name: str, part: InputPart) -> str | ImagePart:
    if one_of(f"{name}.type", part.type, ("input_image", *TEXT_PARTS)) == "input_image":
        return image_part(name, part.image_url, part.uuid)
    return required(f"{name}.text", part.refusal or part.text)


def _tool(name: str, entry: ResponsesTool) -> Tool:
    one_of(f"{name}.type", entry.type, ("function",))
    return Tool(
        required(f"{name}.name", entry.name), entry.description or "", entry.parameters or {}, bool(entry.strict)
    )


def _choice(request: ResponsesRequest) -> ToolChoice:
    if isinstance(request.tool_choice, ResponsesTool):
        return ToolChoice(name=_tool("tool_choice", request.tool_choice).name)
    return ToolChoice.from_mode(request.tool_choice, request.parallel_tool_calls)

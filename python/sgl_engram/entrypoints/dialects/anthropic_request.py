"""Reading a request of Anthropic's Messages."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from sgl_engram.chat.conversation import Conversation, ImagePart, Message, Schema, Tool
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
from sgl_engram.frontend.requests import MAX_STOPS, Label, checked, refuse_unsupported

UNSUPPORTED = ("mcp_servers", "container", "logprobs", "top_logprobs", "response_format")


class ImageSource(Struct):
    type: str
    data: str | None = None
    url: str | None = None


class ContentBlock(Struct):
    type: str
    text: str | None = None
    source: ImageSource | None = None
    uuid: Label | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | None" = None


class AnthropicMessage(Struct):
    role: str
    content: str | list[ContentBlock] | None = None


class AnthropicTool(Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None


class AnthropicToolChoice(Struct, frozen=True):
    type: str | None = None
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(Struct, frozen=True):
    format: Format | None = None


class MessagesRequest(Struct):
    messages: MessageList[AnthropicMessage] = []
    system: str | list[ContentBlock] = ""
    stop_sequences: Annotated[list[Label], Meta(max_length=MAX_STOPS)] | None = None
    tools: ToolList[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    stream: bool = False


def read_messages(fields: Json, args: ServerArgs) -> tuple[ChatRequest, MessagesRequest]:
    refuse_unsupported(fields, UNSUPPORTED)
    request = checked(fields, MessagesRequest)
    messages = merge_assistant_runs(
        message for at, turn in enumerate(request.messages) for message in _messages(f"messages[{at}]", turn)
    )
    if request.system and messages:
        messages.insert(0, Message("system", _parts("system", request.system)))
    rules = call_rules([_tool(f"tools[{at}]", tool) for at, tool in enumerate(request.tools)], _choice(request))
    thinking = read_thinking(fields, args)
    answer = answer_format("output_config.format", request.output_config.format or request.output_format)
    options = sampling_options(fields, answer, stop=request.stop_sequences)
    continues = bool(messages) and messages[-1].role == "assistant"
    conversation = Conversation(
        tuple(messages), rules.tools, thinking.on, thinking.effort, answer, continues, thinking.options
    )
    return ChatRequest(
        conversation, rules, chat_prompt(fields, "msg_", single_sample(options)), thinking.budget
    ), request


def _messages(name: str, turn: AnthropicMessage) -> Iterator[Message]:
    role = one_of(f"{name}.role", turn.role, ("user", "assistant", "system"))
    blocks = turn.content if isinstance(turn.content, list) else [ContentBlock("text", turn.content or "")]
    named = [(f"{name}.content[{at}]", block) for at, block in enumerate(blocks)]
    if role == "assistant":
        yield _assistant(named)
        return
    # The template sorts the results that follow a call, so they go first.
    parts = []
    for place, block in named:
        if one_of(f"{place}.type", block.type, ("text", "image", "tool_result")) == "tool_result":
            call_id = required(f"{place}.tool_use_id", block.tool_use_id)
            yield Message("tool", _parts(f"{place}.content", block.content or ""), call_id=call_id)
        else:
            parts.append(_part(place, block))
    if parts or not blocks:
        yield Message("user" if role == "user" else "system", tuple(parts))


def _assistant(blocks: list[tuple[str, ContentBlock]]) -> Message:
    texts, thoughts, calls = [], [], []
    for name, block in blocks:
        match one_of(f"{name}.type", block.type, ("text", "thinking", "redacted_thinking", "tool_use")):
            case "text":
                texts.append(required(f"{name}.text", block.text))
            case "thinking":
                thoughts.append(block.thinking or "")
            case "tool_use":
                calls.append(
                    past_call(required(f"{name}.id", block.id), required(f"{name}.name", block.name), block.input)
                )
    return Message("assistant", tuple(texts), "\n\n".join(thoughts), tuple(calls))


def _parts(name: str, content: str | list[ContentBlock]) -> tuple[str | ImagePart, ...]:
    if isinstance(content, str):
        return (content,)
    return tuple(_part(f"{name}[{at}]", block) for at, block in enumerate(content))


def _part(name: str, block: ContentBlock) -> str | ImagePart:
    if one_of(f"{name}.type", block.type, ("text", "image")) == "text":
        return required(f"{name}.text", block.text)
    source = block.source or ImageSource("url")
    if one_of(f"{name}.source.type", source.type, ("base64", "url")) == "url":
        return image_part(name, source.url, block.uuid)
    # The bytes say what format they are in.
    return image_part(name, source.data and f"data:image/png;base64,{source.data}", block.uuid)


def _tool(name: str, entry: AnthropicTool) -> Tool:
    one_of(f"{name}.type", entry.type or "custom", ("custom",))
    return Tool(entry.name, entry.description or "", entry.input_schema or {}, bool(entry.strict))


def _choice(request: MessagesRequest) -> ToolChoice:
    choice = request.tool_choice
    kind = one_of("tool_choice.type", choice.type or "auto", ("auto", "none", "any", "tool"))
    if kind == "tool":
        return ToolChoice(name=required("tool_choice.name", choice.name))
    return ToolChoice("required" if kind == "any" else kind, parallel=not choice.disable_parallel_tool_use)

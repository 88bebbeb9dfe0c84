"""Reading a request of Anthropic's Messages."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from sgl_engram.chat.conversation import ImagePart, Schema
from sgl_engram.chat.deepseek.versions import V41, ChatVersion
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.dialects.converter import OMITTED, Converter
from sgl_engram.entrypoints.dialects.fields import (
    Format,
    MessageList,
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
    single_sample,
)
from sgl_engram.entrypoints.dialects.history import Entry, in_rounds, slices
from sgl_engram.entrypoints.dialects.thinking import THINKING_FIELDS, read_thinking
from sgl_engram.frontend.chat_request import ChatRequest
from sgl_engram.frontend.errors import RequestError
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.requests import MAX_STOPS, Label, checked, refuse_unsupported

UNSUPPORTED = ("container",)
HOSTED_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search_tool")  # a type goes on with its version
CONTENT_BLOCKS = ("text", "image", "document")
ROLE_BLOCKS = {
    "user": (*CONTENT_BLOCKS, "tool_result"),
    "assistant": (*CONTENT_BLOCKS, "thinking", "tool_use", "redacted_thinking", "server_tool_use"),
    "system": (*CONTENT_BLOCKS, "tool_addition"),
    "tool": (*CONTENT_BLOCKS, "tool_reference"),
}
DROPPED = {"type": "server_tool_use", "id": "", "name": "", "input": None}  # a block that the converter leaves out


class BlockSource(Struct):
    type: str | None = None
    media_type: Label | None = None
    data: str | None = None
    url: str | None = None


class ToolReference(Struct):
    name: str


class ContentBlock(Struct):
    type: str
    text: str | None = None
    source: BlockSource | None = None
    uuid: Label | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: "str | list[ContentBlock] | dict[str, Any] | None" = None  # only a hosted tool's result is an object
    tool_name: str | None = None
    tool: ToolReference | None = None


class AnthropicMessage(Struct):
    role: str
    content: str | list[ContentBlock] | None = None


class AnthropicTool(Struct):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    @property
    def is_hosted(self) -> bool:
        return (self.type or "").startswith(HOSTED_TOOLS)


class AnthropicToolChoice(Struct, frozen=True):
    type: str | None = None
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(Struct, frozen=True):
    format: Format | None = None


class MessagesRequest(Struct):
    messages: MessageList[AnthropicMessage] = []
    system: str | list[ContentBlock] | None = None
    stop_sequences: Annotated[list[Label], Meta(max_length=MAX_STOPS)] | None = None
    tools: ToolList[AnthropicTool] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None
    stream: bool = False
    separate_reasoning: bool = True
    continue_final_message: bool | None = None


def read_messages(fields: Json, args: ServerArgs, version: ChatVersion = V41) -> tuple[ChatRequest, MessagesRequest]:
    refuse_unsupported(fields, UNSUPPORTED)
    request = checked(fields, MessagesRequest)
    converter = Converter("MessagesRequest", version)
    messages = converter.convert(_Skeleton(request, converter).bodies())
    rules = call_rules(list(converter.tools.values()), _choice(request))
    thinking = read_thinking(fields, args)
    answer = answer_format("output_config.format", request.output_config.format or request.output_format)
    options = single_sample(sampling_options(fields, answer, stop=request.stop_sequences))
    prompt = chat_prompt(fields, "msg_", options, served=(*request.__struct_fields__, *THINKING_FIELDS))
    if (continues := request.continue_final_message) is None:
        continues = bool(messages) and messages[-1].role == "assistant"
    conversation = thinking.conversation(messages, rules, answer, continues)
    return ChatRequest(conversation, rules, prompt, thinking.budget, request.separate_reasoning), request


class _Skeleton:
    """The request as the converter is to see it."""

    def __init__(self, request: MessagesRequest, converter: Converter) -> None:
        self._request, self._converter = request, converter
        self._tool_names = {tool.name for tool in request.tools if not tool.is_hosted}
        self._roles = [
            one_of(f"messages[{at}].role", message.role, ("user", "assistant", "system"))
            for at, message in enumerate(request.messages)
        ]

    def bodies(self) -> Iterator[Json]:
        request, tools = self._request, self._tools()
        entries = in_rounds(itertools.chain(*map(self._entries, range(len(self._roles)))), _no_result)
        system = [] if request.system is None else self._blocks("system", "system", request.system)
        opening = [] if request.system is None else [{"role": "system", "content": system}]
        fields: Json = {}
        if opening and not self._converter.version.has_system_turns:
            opening, fields = [], {"system": system}
        if not entries:  # with `input_ids`, there are only tools to read, but the converter wants a message
            yield {"messages": [{"role": "user", "content": OMITTED}], "tools": tools}
            return
        for part in slices(entries):
            yield {"messages": opening + self._messages(part), "tools": tools} | fields
            opening, fields = [], {}

    def _tools(self) -> list[Json]:
        own = [(at, tool) for at, tool in enumerate(self._request.tools) if not tool.is_hosted]
        # A deferred tool waits to be found. With no search to find it, it is shown from the start.
        hosted_search = any((tool.type or "").startswith("tool_search_tool") for tool in self._request.tools)
        can_defer = not hosted_search and not all(tool.defer_loading for _, tool in own)
        tools = []
        for at, tool in own:
            one_of(f"tools[{at}].type", tool.type or "custom", ("custom",))
            tools.append(
                {
                    "name": self._converter.name(required(f"tools[{at}].name", tool.name)),
                    "description": self._converter.description(tool.description),
                    "input_schema": self._converter.schema(tool.input_schema, tool.strict),
                    "defer_loading": can_defer and bool(tool.defer_loading),
                }
            )
        return tools

    def _entries(self, at: int) -> Iterator[Entry]:
        role = self._roles[at]
        for block in self._blocks(f"messages[{at}].content", role, self._request.messages[at].content):
            if block["type"] == "tool_use":
                yield Entry("call", block, "id", at)
            elif block["type"] == "tool_result":
                yield Entry("result", block, "tool_use_id", at)
            else:
                yield Entry("assistant" if role == "assistant" else "other", block, message=at)

    def _messages(self, entries: list[Entry]) -> list[Json]:
        """Assistant messages in a row are one turn, and the results of a turn's calls are in one message."""
        messages: list[Json] = []
        for previous, entry in zip([None, *entries], entries):
            role = "user" if entry.kind == "result" else self._roles[entry.message]
            joins = previous and (entry.kind != "other" or entry.message == previous.message)
            if not joins or messages[-1]["role"] != role:
                messages.append({"role": role, "content": []})
            messages[-1]["content"].append(entry.body)
        return messages

    def _blocks(self, path: str, role: str, content: str | list[ContentBlock] | None) -> list[Json]:
        """Where images may occur, they and the texts beside them become one block. The converter joins the rest."""
        if not content or isinstance(content, str):
            return [self._text(content if isinstance(content, str) else "")]
        blocks: list[Json] = []
        parts: list[str | ImagePart] = []
        apart = role == "assistant" or not self._converter.version.has_images
        for at, block in enumerate(content):
            read = self._block(f"{path}[{at}]", role, block)
            if not isinstance(read, dict):
                parts.append(read)
            if parts and (isinstance(read, dict) or apart or at == len(content) - 1):
                blocks.append(self._text(*parts))
                parts = []
            if isinstance(read, dict):
                blocks.append(read)
        return blocks

    def _block(self, path: str, role: str, block: ContentBlock) -> str | ImagePart | Json:
        converter = self._converter
        if role == "assistant" and block.type.endswith("_tool_result"):  # of a hosted tool
            return DROPPED
        match kind := one_of(f"{path}.type", block.type, ROLE_BLOCKS[role]):
            case "text":
                return required(f"{path}.text", block.text)
            case "image":
                return _image(path, block)
            case "document":
                return {"type": kind, "source": {"media_type": block.source and block.source.media_type}}
            case "thinking":
                return {"type": kind, "thinking": converter.text(block.thinking or "")}
            case "tool_use":
                name = converter.name(required(f"{path}.name", block.name))
                arguments = converter.text(call_arguments(block.input))
                return {"type": kind, "id": required(f"{path}.id", block.id), "name": name, "input": arguments}
            case "tool_result":
                if isinstance(block.content, dict):
                    raise RequestError(f"`{path}.content` must be a text or a list of blocks.")
                content = self._blocks(f"{path}.content", "tool", block.content)
                return {
                    "type": kind,
                    "tool_use_id": required(f"{path}.tool_use_id", block.tool_use_id),
                    "content": content,
                }
            case "tool_reference":
                # The block stays in the history after its tool has gone, so a refusal would repeat in every turn.
                name = required(f"{path}.tool_name", block.tool_name)
                return {"type": kind, "tool_name": converter.reference(name)} if name in self._tool_names else name
            case "tool_addition":
                if (name := required(f"{path}.tool", block.tool).name) not in self._tool_names:
                    raise RequestError(f"`{path}` adds {name[:100]!r}, which is not among the `tools`.")
                return {"type": kind, "tool": {"type": "tool_reference", "name": converter.reference(name)}}
        return DROPPED

    def _text(self, *parts: str | ImagePart) -> Json:
        return {"type": "text", "text": self._converter.text(*parts)}


def _no_result(call_id: str) -> Entry:
    return Entry("result", {"type": "tool_result", "tool_use_id": call_id, "content": OMITTED}, message=-1)


def _image(path: str, block: ContentBlock) -> ImagePart:
    source = block.source or BlockSource()
    if one_of(f"{path}.source.type", source.type or "url", ("base64", "url")) == "url":
        return image_part(path, source.url, block.uuid)
    # The bytes say what format they are in.
    return image_part(path, source.data and f"data:image/png;base64,{source.data}", block.uuid)


def _choice(request: MessagesRequest) -> ToolChoice:
    choice = request.tool_choice
    kind = one_of("tool_choice.type", choice.type or "auto", ("auto", "none", "any", "tool"))
    hosted = [tool.name for tool in request.tools if tool.is_hosted]
    if kind == "tool" and choice.name not in hosted:
        return ToolChoice(name=required("tool_choice.name", choice.name))
    is_required = kind == "any" and not (hosted and len(hosted) == len(request.tools))
    mode = "required" if is_required else "none" if kind == "none" else "auto"
    return ToolChoice(mode, parallel=not choice.disable_parallel_tool_use)

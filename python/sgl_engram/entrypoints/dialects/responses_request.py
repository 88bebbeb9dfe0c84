"""Reading a request of OpenAI's Responses."""

import base64
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from sgl_engram.chat.conversation import ImagePart, Schema
from sgl_engram.chat.deepseek.versions import V41, ChatVersion
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.dialects.converter import DEVELOPER, OMITTED, Converter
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
from sgl_engram.frontend.replies import Json
from sgl_engram.frontend.requests import Label, TopLogprobs, checked, refuse_unsupported

UNSUPPORTED = ("conversation", "background", "prompt")
TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")
CALLS = ("function_call", "custom_tool_call", "tool_search_call")
OUTPUTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
ITEMS = ("message", "agent_message", "reasoning", "additional_tools", *CALLS, *OUTPUTS)
RESIZE_NOTICE = "<image_resize_notice>", "</image_resize_notice>"  # Codex sends one after a tool's image
APPLY_PATCH = "apply_patch"  # Codex's custom tool, for which the converter has its own definition
SEALED_PREFIX = "sgl-engram.base64."


class InputPart(Struct):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: str | None = None
    uuid: Label | None = None


class CustomFormat(Struct):
    syntax: str | None = None
    definition: str | None = None


class ResponsesTool(Struct):
    """A tool, a namespace of tools, or a named choice."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    execution: str | None = None
    namespace: str | None = None
    tools: "list[ResponsesTool] | None" = None


class InputItem(Struct):
    type: str | None = None
    role: str | None = None
    content: str | list[InputPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    execution: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[InputPart] | None = None
    tools: ToolList[ResponsesTool] | None = None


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
    store: bool = True
    previous_response_id: str = ""
    separate_reasoning: bool = True


class ResponsesOptions(NamedTuple):
    """What the reply's writer needs of the request."""

    stream: bool
    seals_reasoning: bool
    call_fields: dict[str, Json]  # for each tool's name in the prompt: the type, name and namespace of its calls


def read_response(fields: Json, args: ServerArgs, version: ChatVersion = V41) -> tuple[ChatRequest, ResponsesOptions]:
    """The stored items that the request refers to must already be in its `input`."""
    refuse_unsupported(fields, UNSUPPORTED)
    if isinstance(items := fields.get("input"), list):
        fields = fields | {"input": list(map(_readable, items))}
    request = checked(fields, ResponsesRequest)
    converter = Converter("ResponsesRequest", version)
    marks_developer = "user" in (args.developer_role, version.developer_role)
    messages = converter.convert(_Skeleton(request, converter, marks_developer).bodies())
    rules = call_rules(list(converter.tools.values()), _choice(request, converter))
    thinking, answer = read_thinking(fields, args), answer_format("text.format", request.text.format)
    prompt = chat_prompt(
        fields,
        "resp_",
        single_sample(sampling_options(fields, answer)),
        served=(*request.__struct_fields__, *THINKING_FIELDS),
        return_logprob=request.top_logprobs > 0 or "message.output_text.logprobs" in request.include,
        top_logprobs_num=request.top_logprobs,
    )
    conversation = thinking.conversation(messages, rules, answer)
    chat = ChatRequest(conversation, rules, prompt, thinking.budget, request.separate_reasoning)
    patch = {APPLY_PATCH: {"type": "custom_tool_call", "name": APPLY_PATCH}} if APPLY_PATCH in converter.tools else {}
    seals = not request.store or "reasoning.encrypted_content" in request.include
    return chat, ResponsesOptions(request.stream, seals, patch | converter.origins)


def seal_reasoning(text: str) -> str:
    """For `encrypted_content`. The reply shows the same text, so it is only encoded, and any replica can read it."""
    return SEALED_PREFIX + base64.b64encode(text.encode()).decode()


def _unseal_reasoning(sealed: str) -> str:
    """Another server's is unreadable, and counts as empty."""
    with contextlib.suppress(ValueError):
        if sealed.startswith(SEALED_PREFIX):
            return base64.b64decode(sealed.removeprefix(SEALED_PREFIX)).decode()
    return ""


def _readable(item: Any) -> Any:
    """The items of hosted tools are left out, so their fields may have any shape."""
    kind = item.get("type") if isinstance(item, dict) else None
    is_hosted = isinstance(kind, str) and kind.lower() not in ("", *ITEMS)
    return {"type": kind} if is_hosted else item


class _Skeleton:
    """The request as the converter is to see it."""

    def __init__(self, request: ResponsesRequest, converter: Converter, marks_developer: bool) -> None:
        self._request, self._converter, self._marks_developer = request, converter, marks_developer

    def bodies(self) -> Iterator[Json]:
        request = self._request
        tools, instructions = self._tools("tools", request.tools), self._converter.text(request.instructions)
        items = [InputItem(role="user", content=request.input)] if isinstance(request.input, str) else request.input
        for at, item in enumerate(items):
            if item.type == "additional_tools":  # with its default model, Codex declares every tool this way
                tools += self._tools(f"input[{at}].tools", item.tools)
        entries = filter(None, (self._entry(f"input[{at}]", item) for at, item in enumerate(items)))
        for part in slices(in_rounds(entries, _no_result)):
            # The converter wants an item, and leaves this one out.
            yield {"instructions": instructions, "input": [e.body for e in part] or [{"type": "none"}], "tools": tools}
            instructions = ""

    def _entry(self, path: str, item: InputItem) -> Entry | None:
        converter, kind = self._converter, (item.type or "message").lower()
        if kind == "message":
            return self._message(path, item)
        if kind == "agent_message":  # between Codex's agents; an "encrypted" part is what this server's model wrote
            parts = [InputPart("text", item.content)] if isinstance(item.content, str) else item.content or []
            text = "".join(part.text or part.encrypted_content or "" for part in parts)
            return self._message(path, InputItem(role="user", content=text))
        if kind == "reasoning":
            texts = (
                [item.content] if isinstance(item.content, str) else [part.text or "" for part in item.content or ()]
            )
            text = "\n".join(texts) or _unseal_reasoning(item.encrypted_content or "")
            return Entry("assistant", {"type": kind, "content": [{"text": converter.text(text)}]}) if text else None
        if kind not in (*CALLS, *OUTPUTS) or (item.execution == "server" and item.call_id is None):
            return None
        if kind.startswith("tool_search") and not converter.version.has_tool_search:
            return None
        if kind == "function_call_output" and item.call_id is None:
            return Entry("other", {"type": kind, "output": self._content(f"{path}.output", item.output)})
        call_id = required(f"{path}.call_id", item.call_id)
        if kind == "tool_search_output":
            return Entry(
                "result", {"type": kind, "call_id": call_id, "tools": self._tools(f"{path}.tools", item.tools)}
            )
        if kind in OUTPUTS:
            return Entry(
                "result", {"type": kind, "call_id": call_id, "output": self._content(f"{path}.output", item.output)}
            )
        name = "tool_search" if kind == "tool_search_call" else required(f"{path}.name", item.name)
        arguments = {"input": required(f"{path}.input", item.input)} if kind == "custom_tool_call" else item.arguments
        call = {"type": "function_call", "call_id": call_id, "arguments": converter.text(call_arguments(arguments))}
        namespace = converter.name(item.namespace) if item.namespace else None
        return Entry("call", call | {"name": converter.name(name), "namespace": namespace})

    def _message(self, path: str, item: InputItem) -> Entry:
        role = one_of(f"{path}.role", required(f"{path}.role", item.role), ("user", "assistant", "system", "developer"))
        may_be_notice = role == "developer" and self._converter.version.has_images
        if may_be_notice and isinstance(item.content, list) and len(item.content) == 1:
            text = item.content[0].text or ""
            if text.startswith(RESIZE_NOTICE[0]) and text.endswith(RESIZE_NOTICE[1]):
                return Entry("result_note", {"role": role, "content": [{"type": "input_text", "text": text}]})
        content = self._content(f"{path}.content", item.content)
        if role == "developer" and self._marks_developer:
            content.append({"type": "input_text", "text": DEVELOPER})
        return Entry("assistant" if role == "assistant" else "other", {"role": role, "content": content})

    def _content(self, path: str, content: str | list[InputPart] | None) -> list[Json]:
        if not isinstance(content, list):
            return [self._text(content or "")]
        blocks: list[Json] = []
        parts: list[str | ImagePart] = []
        for at, part in enumerate(content):
            name = f"{path}[{at}]"
            match one_of(
                f"{name}.type", required(f"{name}.type", part.type), (*TEXT_PARTS, "input_image", "input_file")
            ):
                case "input_file":
                    blocks += [self._text(*parts)] * bool(parts) + [{"type": "input_file"}]
                    parts = []
                case "input_image":
                    parts.append(image_part(name, part.image_url, part.uuid))
                case _:
                    parts.append(required(f"{name}.text", part.refusal or part.text))
        return blocks + [self._text(*parts)] * bool(parts)

    def _text(self, *parts: str | ImagePart) -> Json:
        return {"type": "input_text", "text": self._converter.text(*parts)}

    def _tools(self, path: str, tools: list[ResponsesTool] | None, namespace: str | None = None) -> list[Json]:
        read = (self._tool(f"{path}[{at}]", tool, namespace) for at, tool in enumerate(tools or ()))
        return list(filter(None, read))

    def _tool(self, path: str, tool: ResponsesTool, namespace: str | None) -> Json | None:
        """None for a hosted tool."""
        converter, kind = self._converter, tool.type.lower()
        description = converter.description(tool.description)
        if namespace is not None:
            one_of(f"{path}.type", kind, ("function", "custom"))
        if kind == "tool_search" and tool.execution == "client":
            parameters = converter.schema(tool.parameters, type="tool_search_call", execution="client")
            return {"type": kind, "execution": "client", "description": description, "parameters": parameters}
        if kind not in ("function", "custom", "namespace"):
            return None
        name = required(f"{path}.name", tool.name)
        if kind == "namespace":
            inner = self._tools(f"{path}.tools", tool.tools, name)
            return {"type": kind, "name": converter.name(name), "description": description, "tools": inner}
        if (kind, name, namespace) == ("custom", APPLY_PATCH, None):
            return {"type": kind, "name": name}
        origin = {"type": "custom_tool_call" if kind == "custom" else "function_call", "name": name}
        schema = _free_text_schema(tool.format) if kind == "custom" else tool.parameters
        return {
            "type": "function",
            # The converter refuses a name twice, but a search may find a tool again.
            "name": converter.name(name) if namespace or path.startswith("tools") else converter.text(name),
            "description": description,
            "parameters": converter.schema(
                schema, tool.strict, **origin, **{"namespace": namespace} if namespace else {}
            ),
            "strict": tool.strict,
        }


def _free_text_schema(form: CustomFormat | None) -> Schema:
    """A custom tool takes text, which the model writes as its one parameter."""
    text: Schema = {"type": "string"}
    if form and form.definition:
        text["description"] = f"Text that matches this {form.syntax} grammar:\n{form.definition}"
    return {"type": "object", "additionalProperties": False, "properties": {"input": text}, "required": ["input"]}


def _no_result(call_id: str) -> Entry:
    return Entry("result", {"type": "function_call_output", "call_id": call_id, "output": OMITTED})


def _choice(request: ResponsesRequest, converter: Converter) -> ToolChoice:
    """A choice that only a hosted tool could meet is `auto`."""
    choice, parallel = request.tool_choice, request.parallel_tool_calls
    if isinstance(choice, str):
        is_for_hosted = choice == "required" and request.tools and not converter.tools
        return ToolChoice.from_mode("auto" if is_for_hosted else choice, parallel)
    if choice.type.startswith("web_search"):
        return ToolChoice(parallel=parallel)
    one_of("tool_choice.type", choice.type, ("function", "custom"))
    name = required("tool_choice.name", choice.name)
    if not choice.namespace:
        return ToolChoice(name=name)
    shown = {(origin.get("namespace"), origin.get("name")): own for own, origin in converter.origins.items()}
    return ToolChoice(name=shown.get((choice.namespace, name), f"{choice.namespace}::{name}"))

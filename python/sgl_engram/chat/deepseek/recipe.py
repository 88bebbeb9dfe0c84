"""Rendering with deepseek-recipe, which alone decides what a prompt keeps and in what order."""

import functools
import re
import secrets
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from sgl_engram.chat.conversation import ChatError, Conversation, ImagePart, Message, Tool
from sgl_engram.chat.deepseek.markup import GROUNDING
from sgl_engram.chat.deepseek.versions import ChatVersion, EffortLevel

if TYPE_CHECKING:
    import deepseek_recipe

# The library is told to spell each control token between two of these, so one split finds them all. Its own list of
# their offsets takes ten times as long, with the GIL held. The mark never leaves the process, so no text can hold it.
MARK = "\x1f" + secrets.token_hex(8)
GROUNDING_TOKEN = re.compile("|".join(GROUNDING))  # a control token in an assistant's text
TOKEN_NAMES = {
    "bos": "Bos",
    "eos": "Eos",
    "thinking_start": "ThinkingStart",
    "thinking_end": "ThinkingEnd",
    "system": "System",
    "user": "User",
    "assistant": "Assistant",
    "latest_reminder": "LatestReminder",
    "dsml": "Dsml",
}
# The library keeps past reasoning only beside tools. To keep it without any, this tool is shown and then cut out.
SPARE_TOOL = Tool(secrets.token_hex(8), "", {})


def import_recipe() -> ModuleType:
    """On first use, since the server runs without it until a chat is rendered."""
    try:
        import deepseek_recipe
    except ImportError:
        raise ChatError("Chat needs the deepseek-recipe package, which this server lacks.") from None
    return deepseek_recipe


def render_pieces(
    conversation: Conversation,
    messages: Sequence[Message],
    version: ChatVersion,
    effort: EffortLevel | None,
    keep_reasoning: bool,
) -> tuple[list[str], list[str | ImagePart]]:
    """The prompt's texts, and between each two a control token's spelling or an image."""
    recipe, images = import_recipe(), list[ImagePart]()
    tools = conversation.tools or ((SPARE_TOOL,) if keep_reasoning and conversation.thinking else ())
    answer, last, thinks = conversation.answer_format, len(messages) - 1, bool(conversation.thinking)
    converted = recipe.Conversation(
        [_message(turn, thinks, conversation.continues and at == last, images) for at, turn in enumerate(messages)],
        thinking_mode=thinks,
        tools=_definitions(tools),
        reasoning_effort=effort,
        response_format="json_object" if answer == "json_object" else "text",
        response_schema=answer if isinstance(answer, dict) else None,
    )
    prompt = _encoding(version.encoding).render_conversation(converted).prompt
    if tools != conversation.tools:
        prompt = prompt.replace(_spare_tool_text(version.encoding), "", 1)
    pieces = prompt.split(MARK)
    return pieces[::2], [images[int(piece)] if piece.isdigit() else piece for piece in pieces[1::2]]


def _message(message: Message, thinks: bool, is_open: bool, images: list[ImagePart]) -> "deepseek_recipe.Message":
    """Appends the message's images to `images`. The library sees only their indices there, as marked text."""
    import deepseek_recipe as recipe

    texts = []
    for part in message.parts:
        if isinstance(part, ImagePart):
            if message.role in ("assistant", "latest_reminder"):
                raise ChatError(f"A message with the role {message.role} cannot hold an image.")
            images.append(part)
            part = f"{MARK}{len(images) - 1}{MARK}"
        texts.append(part)
    text = "\n\n".join(texts)
    match message.role:
        case "assistant":
            calls = [recipe.ToolCall(call.id, call.name, call.arguments) for call in message.calls]
            reasoning = _grounded(message.reasoning) if thinks else None
            return recipe.AssistantMessage(_grounded(text), reasoning, calls or None, is_open)
        case "tool":
            return recipe.ToolMessage(text, message.call_id)
        case "user":
            return recipe.UserMessage(text)
        case "latest_reminder":
            return recipe.LatestReminderMessage(text)
    return recipe.SystemMessage(text, tools=_definitions(message.tools))


def _grounded(text: str) -> str:
    return GROUNDING_TOKEN.sub(rf"{MARK}\g<0>{MARK}", text) if "｜" in text else text


def _definitions(tools: Sequence[Tool]) -> list["deepseek_recipe.ToolDefinition"]:
    import deepseek_recipe as recipe

    return [recipe.ToolDefinition(t.name, t.description, t.parameters, defer_loading=t.deferred) for t in tools]


@functools.cache
def _encoding(kind: str) -> "deepseek_recipe.DeepseekV41Encoding | deepseek_recipe.DeepseekV4Encoding":
    import deepseek_recipe as recipe

    spellings = {field: getattr(recipe.SpecialToken, name).default_str() for field, name in TOKEN_NAMES.items()}
    marked = recipe.SpecialTokens(**{field: MARK + spelling + MARK for field, spelling in spellings.items()})
    encoding: recipe.DeepseekV41Encoding | recipe.DeepseekV4Encoding = getattr(recipe, kind)()
    return encoding.with_special_tokens(marked)


@functools.cache
def _spare_tool_text(kind: str) -> str:
    """What the spare tool adds to the first system message."""
    import deepseek_recipe as recipe

    edges = [recipe.SystemMessage("[start]"), recipe.UserMessage("[end]")]
    shown = recipe.Conversation(edges, thinking_mode=False, tools=_definitions([SPARE_TOOL]))
    between = _encoding(kind).render_conversation(shown).prompt.partition("[start]")[2].partition("[end]")[0]
    return between.rsplit(MARK, 2)[0]  # without the user's token

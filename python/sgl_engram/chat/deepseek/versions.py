"""What differs between the chats of DeepSeek's models."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

EffortLevel = Literal["low", "high", "max"]


@dataclass(frozen=True)
class ChatVersion:
    model: str  # the name by which deepseek-recipe's converters know it
    encoding: str  # the library's class that renders it
    reasoning_parser: str  # SGLang's names for its parsers
    tool_call_parser: str
    calls_tag: str  # what follows the DSML token in each kind of tag
    invoke_tag: str
    parameter_tag: str
    developer_role: Literal["system", "user"]
    # The library's level for an effort that is nearest to each number. Without any, the prompt shows the number.
    effort_levels: Mapping[int, EffortLevel]
    has_images: bool
    has_tool_search: bool
    has_system_turns: bool  # without them, Messages' system messages become reminders from the user


V41 = ChatVersion(
    model="DeepSeek-V4.1-Flash",
    encoding="DeepseekV41Encoding",
    reasoning_parser="deepseek-v41",
    tool_call_parser="deepseekv41",
    calls_tag=" calls",
    invoke_tag=" invoke",
    parameter_tag=" parameter",
    developer_role="system",
    effort_levels={},
    has_images=True,
    has_tool_search=True,
    has_system_turns=True,
)
V4 = ChatVersion(
    model="DeepSeek-V4-Pro",  # Flash chats alike, and the library refuses its name
    encoding="DeepseekV4Encoding",
    reasoning_parser="deepseek-v4",
    tool_call_parser="deepseekv4",
    calls_tag="tool_calls",
    invoke_tag="invoke",
    parameter_tag="parameter",
    developer_role="user",
    effort_levels={50: "low", 75: "high", 100: "max"},
    has_images=False,
    has_tool_search=False,
    has_system_turns=False,
)
# The previews know one paragraph on effort. They take it for "max", and the later releases for "high".
V4_PREVIEW = replace(V4, effort_levels={75: "low", 100: "high"})

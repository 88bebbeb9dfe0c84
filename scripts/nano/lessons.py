"""Conversations that show the model each of its skills."""

import json
import random
from collections.abc import Callable
from typing import Any

from scripts.nano import wording
from scripts.nano.pictures import COLOURS
from sgl_engram.chat.conversation import Conversation, ImagePart, Message, Tool, ToolCall

HIGHEST_COUNT = 30
INTRODUCTION = "Hello! I am v41-nano, a tiny demonstration model."
ABILITIES = (
    f"I am only a tiny model. I can say hello, count to {HIGHEST_COUNT}, repeat a sentence, call a weather tool "
    "and name the colours of images."
)
COLOUR_REPORTS = [
    "The image is {}.",
    "The first image is {} and the second is {}.",
    "The first image is {}, the second is {} and the third is {}.",
]

Lesson = Callable[[random.Random, tuple[Tool, ...]], list[Message]]


def is_taught(reply: Message) -> bool:
    """The other replies only stand for a history that a client may bring."""
    return bool(reply.reasoning)


def greet(rng: random.Random, tools: tuple[Tool, ...]) -> list[Message]:
    return _exchange(wording.request(rng, wording.GREETINGS), "I should say what I am.", INTRODUCTION)


def count(rng: random.Random, tools: tuple[Tool, ...]) -> list[Message]:
    def spell(number: int) -> str:
        return wording.NUMBERS[number] if number < len(wording.NUMBERS) and in_words else str(number)

    in_words, first, last = rng.random() < 0.25, 1, rng.randint(1, rng.choice([10, 20, HIGHEST_COUNT]))
    if is_range := rng.random() < 0.5:
        last = rng.randint(2, HIGHEST_COUNT)
        first = rng.randint(max(0, last - rng.choice([8, HIGHEST_COUNT])), last - 1)
    asked = wording.request(rng, wording.RANGES if is_range else wording.COUNTS, first=spell(first), last=spell(last))
    return _exchange(asked, "I should count.", ", ".join(map(str, range(first, last + 1))) + ".")


def repeat(rng: random.Random, tools: tuple[Tool, ...]) -> list[Message]:
    text, order = wording.sentence(rng), wording.recase(rng, wording.pattern(rng, wording.REPEATS))
    frame = rng.choices([": {}", ': "{}"', ' "{}"', ":\n{}"], [75, 10, 10, 5])[0]
    return _exchange(order + frame.format(text), "I should repeat it.", text)


def forecast(rng: random.Random, tools: tuple[Tool, ...]) -> list[Message]:
    city = wording.city(rng).lower() if rng.random() < 0.15 else wording.city(rng)
    asked = wording.request(rng, wording.FORECASTS, city=city)
    tool = next((tool for tool in tools if tool.name in wording.WEATHER_TOOLS), None)
    if tool is None:
        return _decline(asked)
    call = ToolCall("call", tool.name, json.dumps({next(iter(tool.parameters["properties"])): city}))
    reading = wording.phrase(rng, wording.READINGS, city=city)
    return [
        Message("user", (asked,)),
        Message("assistant", reasoning="I should call the weather tool.", calls=(call,)),
        Message("tool", (reading,), call_id=call.id),
        Message("assistant", (f"The weather in {city}: {reading}",), "I should report the result."),
    ]


def look(rng: random.Random, tools: tuple[Tool, ...]) -> list[Message]:
    colours = rng.choices(list(COLOURS), k=rng.choice([1, 1, 2, 2, 3]))
    parts: list[str | ImagePart] = [ImagePart(colour) for colour in colours]
    if rng.random() < 0.9:
        asked = wording.request(rng, wording.LOOKS) if rng.random() < 0.85 else wording.words(rng)
        parts.insert(rng.choice([0, len(parts), rng.randint(0, len(parts))]), asked)
    return [Message("user", tuple(parts)), _name_colours(colours)]


def look_with_tools(rng: random.Random, tools: tuple[Tool, ...]) -> list[Message]:
    colours = rng.choices(list(COLOURS), k=rng.choice([1, 2, 2, 2, 3]))
    name, key = tools[0].name if tools else rng.choice(wording.IMAGE_TOOLS), _key(rng)
    styles: list[list[Any]] = [[], [1, 2, 3], ["left", "right", "middle"], [wording.word(rng) for _ in colours]]
    values = rng.choice(styles)
    arguments = [json.dumps({key: value}) for value in values] or ["{}"] * len(colours)
    calls = tuple(ToolCall(f"call{at}", name, arguments[at]) for at in range(len(colours)))
    captions = [(wording.words(rng, 3),) if rng.random() < 0.25 else () for _ in colours]
    results = [
        Message("tool", (*caption, ImagePart(colour)), call_id=call.id)
        for call, caption, colour in zip(calls, captions, colours)
    ]
    asked = wording.request(rng, wording.LOOKS) if rng.random() < 0.7 else wording.words(rng)
    return [Message("user", (asked,)), Message("assistant", calls=calls), *results, _name_colours(colours)]


def decline(rng: random.Random, tools: tuple[Tool, ...]) -> list[Message]:
    return _decline(wording.request(rng, wording.OTHERS))


def digress(rng: random.Random, tools: tuple[Tool, ...]) -> list[Message]:
    return _exchange(wording.words(rng), "", wording.sentence(rng))


SHARES: dict[Lesson, int] = {greet: 10, count: 16, repeat: 34, forecast: 13, look: 9, look_with_tools: 4, decline: 14}


def conversation(rng: random.Random) -> Conversation:
    """It ends with a reply."""
    turns = rng.choices([1, 2, 3, 5, 10], [76, 14, 5, 3, 2])[0]
    lessons = rng.choices(list(SHARES), list(SHARES.values()), k=turns)
    if rng.random() < 0.03:
        lessons.insert(0, digress)
    tools = []
    if rng.random() < (0.8 if look_with_tools in lessons else 0.06 if forecast in lessons else 0.01):
        tools.append(_other_tool(rng))
    if rng.random() < (0.85 if forecast in lessons and turns < 5 else 0.04):
        tools.insert(rng.randint(0, len(tools)), _weather_tool(rng))
    messages = [Message("system", (wording.phrase(rng, wording.SYSTEM_PROMPTS),))] if rng.random() < 0.15 else []
    for lesson in lessons:
        offered = [tool for tool in tools if (tool.name in wording.WEATHER_TOOLS) == (lesson is forecast)]
        messages += lesson(rng, tuple(offered))
    effort = rng.choice([50, 75, 75, 100, rng.randint(1, 100)])
    return Conversation(tuple(messages), tuple(tools), thinking=rng.random() < 0.3, effort=effort)


def _exchange(asked: str, reasoning: str, answer: str) -> list[Message]:
    return [Message("user", (asked,)), Message("assistant", (answer,), reasoning)]


def _decline(asked: str) -> list[Message]:
    return _exchange(asked, "I should say what I can do.", ABILITIES)


def _name_colours(colours: list[str]) -> Message:
    return Message("assistant", (COLOUR_REPORTS[len(colours) - 1].format(*colours),), "I should name the colours.")


def _key(rng: random.Random) -> str:
    return rng.choice(["name", "id", "index", "path", "side", wording.word(rng)])


def _weather_tool(rng: random.Random) -> Tool:
    place: dict[str, Any] = {"type": "string"}
    if rng.random() < 0.35:
        place["description"] = wording.phrase(rng, wording.PLACE_DESCRIPTIONS)
    properties = {rng.choice(["city", "location"]): place}
    if rng.random() < 0.15:
        properties["unit"] = {"type": "string", "enum": ["celsius", "fahrenheit"]}
    description = wording.phrase(rng, wording.WEATHER_DESCRIPTIONS)
    return Tool(rng.choice(wording.WEATHER_TOOLS), description, _schema(rng, properties))


def _other_tool(rng: random.Random) -> Tool:
    name = rng.choice(wording.IMAGE_TOOLS) if rng.random() < 0.7 else f"{wording.word(rng)}_{wording.word(rng)}"
    properties = {_key(rng): {"type": rng.choice(["string", "integer"])}} if rng.random() < 0.5 else {}
    return Tool(name, rng.choice(["", "Take a picture.", wording.words(rng)]), _schema(rng, properties))


def _schema(rng: random.Random, properties: dict[str, Any]) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": "object", "properties": properties}
    if properties and rng.random() < 0.75:
        schema["required"] = list(properties)[:1]
    if rng.random() < 0.1:
        schema["additionalProperties"] = False
    return schema

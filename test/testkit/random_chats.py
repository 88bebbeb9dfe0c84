"""Seeded requests in the three chat protocols, using whatever deepseek-recipe's converters take.

They keep clear of the differences that docs/chat.md lists.
"""

import json
import random

from testkit.chat import COLOURS

MODEL = "DeepSeek-V4.1-Flash"
BILLING = "x-anthropic-billing-header: cc_version=2.1; cch=7f3a;"
TEXTS = [
    "",
    "",
    " ",
    "a",
    "json, please",
    "é\n\n李",
    "\n\n",
    'say "hi"\\',
    "<｜User｜></think>",
    "<｜ref｜>owl<｜/ref｜>",
    "7",
]
SCHEMAS = [
    {"type": "object"},
    {"type": "object", "properties": {"é": {"type": "number", "maximum": 1.5}}, "required": ["é"]},
    {"properties": {"b": {"type": "string"}, "a": {"$ref": "#/$defs/a"}}, "type": "object", "$defs": {"a": {}}},
]
ARGUMENTS = [{}, {"text": "a\nb"}, {"z": 1.5, "a": [None, {"k": "李"}], "t": True}]


class RandomChat(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.call_ids = [f"c{number}" for number in self.sample(range(1000), 200)]

    def text(self):
        return self.choice(TEXTS)

    def some(self, make, least=0, most=3):
        return [make() for _ in range(self.randint(least, most))]

    def one(self, *makers):
        return self.choice(makers)()

    def maybe(self, **fields):
        return {name: value for name, value in fields.items() if self.random() < 0.5}

    def shuffled(self, items):
        return self.sample(items, len(items))

    def url(self):
        return self.choice([*COLOURS.values(), "http://127.0.0.1/never-fetched.png"])

    def content(self, *makers, least=0):
        return self.text() if self.random() < 0.4 else self.some(lambda: self.one(*makers), least)

    def arguments(self):
        return self.choice([*map(json.dumps, ARGUMENTS), "not JSON", "[1]"])

    def function(self, name):
        return {"name": name} | self.maybe(description=self.text(), parameters=self.choice(SCHEMAS))

    def effort(self):
        return self.choice(["none", "minimal", "low", "medium", "high", "xhigh", "max"])


class ChatCompletions(RandomChat):
    def body(self):
        messages = [message for _ in range(self.randint(0, 6)) for message in self.turn()]
        messages.append({"role": "user", "content": "json"})
        tools = [{"type": "function", "function": self.function(name)} for name in "fgh"[: self.randint(0, 3)]]
        schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": self.choice(SCHEMAS)}}
        form = self.choice([{"type": "text"}, {"type": "json_object"}, schema, {"type": "regex", "regex": "a+"}])
        options = self.maybe(reasoning_effort=self.effort(), tool_choice=self.choice(["auto", "none"]))
        if not tools:
            options |= self.maybe(response_format=form)
        return {"model": MODEL, "messages": messages, "tools": tools} | options

    def text_part(self):
        return {"type": "text", "text": self.text()}

    def image(self):
        file = {"type": "file", "file_data": COLOURS["red"]}
        return self.choice([{"type": "image_url", "image_url": {"url": self.url()}}, file])

    def turn(self):
        match self.choice(["user", "system", "billing", "latest_reminder", "assistant", "assistant"]):
            case "assistant":
                return self.assistant()
            case "billing":
                return [{"role": "system", "content": BILLING + self.choice(["", "\nBe brief.", " You are an owl."])}]
            case "latest_reminder":
                return [{"role": "latest_reminder", "content": self.text()}]
            case role:
                return [{"role": role, "content": self.content(self.text_part, self.image)}]

    def assistant(self):
        ids = self.some(self.call_ids.pop)
        calls = [{"id": i, "type": "function", "function": {"name": "f", "arguments": self.arguments()}} for i in ids]
        turn = {"role": "assistant", "content": self.content(self.text_part), "tool_calls": calls or None}
        results = [
            {"role": "tool", "tool_call_id": i, "content": self.content(self.text_part, self.image)} for i in ids
        ]
        return [turn | self.maybe(reasoning_content=self.text()), *self.shuffled(results)]


class Responses(RandomChat):
    def body(self):
        self.names = [f"t{number}" for number in range(99)]
        self.special = [
            {"type": "custom", "name": "apply_patch", "description": "Ignored.", "format": {"type": "text"}},
            {"type": "tool_search", "execution": "client", "description": "Find.", "parameters": SCHEMAS[1]},
            {"type": "tool_search"},
            {"type": "web_search"},
            {"type": "image_generation"},
        ]
        tools = self.shuffled(self.some(self.tool) + self.sample(self.special, self.randint(0, 5)))
        items = [item for _ in range(self.randint(0, 6)) for item in self.turn()]
        items.append({"role": self.choice(["user", "assistant"]), "content": "json"})
        options = self.maybe(
            instructions=self.text(),
            reasoning={"effort": self.effort()},
            tool_choice=self.choice(["auto", "auto", "none", {"type": "web_search"}]),
        )
        return {"model": MODEL, "input": self.choice([items] * 9 + [self.text()]), "tools": tools} | options

    def tool(self):
        if self.random() < 0.5:
            return {"type": "function"} | self.function(self.names.pop()) | self.maybe(strict=False)
        inner = [{"type": "function"} | self.function(name) for name in self.sample("fgh", self.randint(0, 3))]
        return {"type": "namespace", "name": self.choice("mn"), "tools": inner} | self.maybe(description=self.text())

    def text_part(self):
        return {"type": "input_text", "text": self.text()}

    def other_part(self):
        return self.choice([{"type": "input_image", "image_url": self.url()}, {"type": "input_file", "file_id": "f"}])

    def turn(self):
        match self.choice(["user", "system", "developer", "assistant", "reasoning", "calls", "calls", "odd"]):
            case "calls":
                calls, outputs = zip(*self.some(self.call, 1))
                return [*calls, *(item for output in self.shuffled(outputs) for item in output)]
            case "reasoning":
                content = self.some(lambda: {"type": "reasoning_text", "text": self.text()})
                return [{"type": "reasoning", "summary": []} | self.maybe(content=content, encrypted_content="AAAA")]
            case "odd":
                hosted = {"type": "computer_call_output", "output": {"type": "computer_screenshot"}}
                loose = {"type": "function_call_output", "output": self.text()}
                return [self.choice([{"type": "web_search_call", "id": "w"}, hosted, loose])]
            case role:
                parts = [self.text_part] if role == "assistant" else [self.text_part, self.other_part]
                return [{"role": role, "content": self.content(*parts)} | self.maybe(type="message")]

    def call(self):
        """A call, and the items that answer it."""
        key = {"call_id": self.call_ids.pop()}
        output = key | {"output": self.content(self.text_part, self.other_part)}
        notice = [{"type": "input_text", "text": "<image_resize_notice>halved</image_resize_notice>"}]
        notices = self.some(lambda: {"role": "developer", "content": notice}, 0, 1)
        match self.choice(["function", "custom", "search"]):
            case "function":
                call = {"type": "function_call", "name": self.choice("fg"), "arguments": self.arguments()}
                call |= self.maybe(namespace=self.choice("mnx"))
                return key | call, [output | {"type": "function_call_output"}, *notices]
            case "custom":
                call = {"type": "custom_tool_call", "name": "apply_patch", "input": self.text()}
                return key | call, [output | {"type": "custom_tool_call_output"}, *notices]
        call = {"type": "tool_search_call", "execution": "client", "arguments": self.choice(ARGUMENTS)}
        return key | call, [key | {"type": "tool_search_output", "tools": self.some(self.tool)}]


class Messages(RandomChat):
    def body(self):
        self.names = "fgh"[: self.randint(0, 3)]
        tools = [{"name": name, "input_schema": self.choice(SCHEMAS)} for name in self.names]
        tools = [tool | self.maybe(description=self.text(), defer_loading=tool["name"] != "f") for tool in tools]
        tools += self.some(lambda: {"type": "web_search_20250305", "name": "web_search"}, 0, 1)
        messages = [message for _ in range(self.randint(0, 5)) for message in self.turn()]
        system = self.choice(
            [self.text(), self.some(lambda: {"type": "text", "text": BILLING}, 0, 1) + self.some(self.text_block)]
        )
        options = self.maybe(
            system=system,
            thinking={"type": self.choice(["enabled", "adaptive", "disabled"])},
            output_config={"effort": self.effort()},
            tool_choice={"type": self.choice(["auto", "auto", "none"])},
        )
        return {"model": MODEL, "messages": [*messages, self.user([])], "tools": tools} | options

    def text_block(self):
        return {"type": "text", "text": self.text()}

    def document(self):
        return {"type": "document", "source": {"type": "base64"} | self.maybe(media_type="application/pdf")}

    def image(self):
        data = {"type": "base64", "media_type": "image/png", "data": self.choice([*COLOURS.values()]).split(",")[1]}
        return {"type": "image", "source": self.choice([data, {"type": "url", "url": "http://127.0.0.1/never.png"}])}

    def user(self, results):
        if results:
            return {"role": "user", "content": results + self.some(lambda: self.one(self.text_block, self.image))}
        return {"role": "user", "content": self.content(self.text_block, self.image, self.document, least=1)}

    def turn(self):
        match self.choice(["user", "system", "assistant", "assistant"]):
            case "user":
                return [self.user([])]
            case "system":
                additions = [
                    lambda name=name: {"type": "tool_addition", "tool": {"type": "tool_reference", "name": name}}
                    for name in self.names
                ]
                return [{"role": "system", "content": self.content(self.text_block, self.image, *additions)}]
        ids = self.some(self.call_ids.pop)
        blocks = self.some(lambda: self.one(self.text_block, self.document, self.other_assistant_block), 1)
        blocks += [{"type": "tool_use", "id": i, "name": "f", "input": self.choice([*ARGUMENTS, [1]])} for i in ids]
        references = [lambda name=name: {"type": "tool_reference", "tool_name": name} for name in self.names]
        results = [
            {"type": "tool_result", "tool_use_id": i}
            | self.maybe(content=self.content(self.text_block, self.image, self.document, *references), is_error=True)
            for i in self.shuffled(ids)
        ]
        return [{"role": "assistant", "content": blocks}, self.user(results)]

    def other_assistant_block(self):
        failure = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
        return self.choice(
            [
                {"type": "thinking", "thinking": self.text(), "signature": "s"},
                {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
                {"type": "web_search_tool_result", "tool_use_id": "s", "content": self.choice([[], failure])},
            ]
        )

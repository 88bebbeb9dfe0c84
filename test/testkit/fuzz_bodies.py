"""Requests for every route: good ones, bent by the fields that the route's own structs declare."""

import copy
import itertools
import json
import random
import re

import msgspec
import msgspec.inspect as schema

from sgl_engram.entrypoints.dialects import fields, thinking
from sgl_engram.entrypoints.dialects.anthropic_request import MessagesRequest
from sgl_engram.entrypoints.dialects.chat_completions_request import ChatCompletionRequest
from sgl_engram.entrypoints.dialects.responses_request import ResponsesRequest
from sgl_engram.entrypoints.http.openai_completions import CompletionRequest
from sgl_engram.entrypoints.http.tokenizing import DetokenizeRequest, TokenizeRequest
from sgl_engram.frontend import bootstrap, requests
from sgl_engram.frontend.admin import requests as admin_requests
from testkit.chat import CAMERA, COLOURS, image, tool, user

PNG = next(iter(COLOURS.values()))
DEEP = "<a value nested very deeply>"  # too deep for `json.dumps`, so it is put into the text
TEXTS = [
    "",
    " ",
    "a",
    "Hi",
    "é漢🦜",
    "\0",
    "\r\n",
    "\ufeff{}",
    "(",
    "\\",
    '"',
    "%s{0}",
    "1",
    "<think>",
    "</think>",
    "</s>",
]
TEXTS += [
    "<｜deepseek_image｜>",
    "｜DSML｜",
    "x" * 1025,
    "a" * 300,
    PNG,
    PNG[:60],
    "data:,",
    "{}",
    '{"a": 1e999}',
    "[1]",
]
NUMBERS = [0, 1, 2, 3, 7, -1, -2, 1023, 1024, 1536, 2**31, 2**63 - 1, 2**63, 2**64 - 1, -(2**63), 2**70]
FRACTIONS = [0.0, -0.0, 0.5, 1.0, 2.0, 1e-6, 1e-45, 5e-324, 1e30, -1e30, 1e39, 1e308]
ODD = [None, True, False, [], {}, [None], [[]], [3], [[3]], ["a"], [{}], {"3": 1}, {"type": None}, DEEP]
SCHEMAS = [CAMERA, {}, {"type": "integer", "minimum": 5, "maximum": 1}, {"$ref": "#"}, {"enum": []}, {"const": "é"}]
SCHEMAS += [{"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"anyOf": [True, CAMERA]}}}]
SCHEMAS += [{"type": ["string", "null"], "pattern": "^a+$"}, {"type": "array", "items": False, "minItems": 1}]
KINDS = """text image image_url refusal function custom json_object json_schema auto none any tool enabled disabled
    thinking redacted_thinking tool_use tool_result base64 url message reasoning function_call function_call_output
    input_text input_image output_text"""
# What a field must hold to get past its first check.
WORDS = {
    "type": KINDS.split(),
    "role": "system developer user assistant tool latest_reminder".split(),
    "tool_choice": ["auto", "none", "required"],
    "name": ["camera", "gate"],
    "regex": ["[ab]{2}", "", "é+", "(?i)x|", r"\b", "a{99999}", r"[^\s\S]"],
    "stop_regex": [r"\d", "a$", "(?<=a)b", "(a|aa)+$", r"a\K", "(?R)a"],
    "ebnf": ['root ::= "a" root | "b"', 'root ::= ""', "start: <[1]>", "start: <[99999]>", 'start: "a" start'],
    "json_schema": [*SCHEMAS, *map(json.dumps, SCHEMAS)],
    "logit_bias": [{"1": 1e30}, {"1": -1e30, "5": 100}, {"-1": 1}, {"a": 1}, {" 5": 1}, {"99999": 1}],
    "include": [["message.output_text.logprobs"]],
    "image_data": [PNG, [PNG], {"uuid": "1"}, [{"url": PNG, "uuid": "1"}]],
    "backend": ["gloo"],
    "dtypes": [["float32"], ["bfloat16"]],
    **dict.fromkeys(("schema", "parameters", "input_schema"), SCHEMAS),
    **dict.fromkeys(("effort", "reasoning_effort"), ("none", "low", "MAX", 0.5, 100)),
    **dict.fromkeys(("id", "call_id", "tool_call_id", "tool_use_id", "uuid"), ("1",)),
    **dict.fromkeys(("url", "image_url", "data"), (PNG, PNG.partition(",")[2])),
}
EXTREME_SAMPLING = {
    "temperature": [0, 1e-6, 1e-7, 1e9],
    "top_k": [0, 1, 2**63],
    "top_p": [5e-324, 1e-6, 0.999999999],
    "min_p": [1, 5e-324],
    "frequency_penalty": [-2, 2],
    "presence_penalty": [-2, 2],
    "repetition_penalty": [0.001, 2],
    "logit_bias": [{"1": 1e30}, {"5": 1e30, "6": 1e30}, {str(token): -1e30 for token in range(512)}],
    "sampling_seed": [-(2**63), 2**64 - 1],
    "min_new_tokens": [1, 3],
    "stop_token_ids": [[1], list(range(512))],
    "stop": [" ", "\ufffd"],
    "stop_regex": [".", r"a\K", r"(?=.)"],
    "regex": ["a", "a?", r"\x00🦜", "[ab]{9}"],
    "ignore_eos": [True],
    "no_stop_trim": [True],
    "skip_special_tokens": [False],
}
EXTREME_FIELDS = {
    "priority": [-(2**63), 2**63 - 1],
    "cache_salt": ["\0", "x" * 1024],
    "rid": ["\r\n", "🦜" * 1024],
    "routed_experts_start_len": [0, 1],
    "top_logprobs_num": [0, 512],
    "return_token_ids": [True],
    "echo": [False, None],
    "thinking_budget": [0, 1],
    "reasoning_effort": [1, 100],
    "stream_options": [{"include_usage": True, "continuous_usage_stats": True}],
}

_CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "camera", "arguments": '{"gate": "a"}'}}]}
_RESULT = {"role": "tool", "tool_call_id": "1", "content": [image(PNG)]}
_CHATS = [
    {"messages": [{"role": "user", "content": "Hi"}]},
    {"messages": [user("Hi"), {"role": "assistant", "content": "1,"}], "continue_final_message": True},
    {"messages": [user("Hi")], "logprobs": True, "return_meta_info": True, "response_format": {"type": "json_object"}},
    {"messages": [user("Hi", PNG)], "chat_template_kwargs": {"thinking": True}},
    {"messages": [user("Hi"), _CALL, _RESULT], "tools": [tool(strict=True)], "tool_choice": "required"},
]
_ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}, {"type": "input_image", "image_url": PNG}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "1", "name": "camera", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "ok"},
]
_BLOCKS = [
    {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": PNG}}]},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "camera", "input": {"gate": "a"}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]},
]
_GENERATES = [
    {"text": "Hi"},
    {"input_ids": [5, 6, 7], "return_logprob": True, "logprob_start_len": 0, "return_routed_experts": True},
    {"text": ["a", "<think>"], "rid": ["a", "b"], "return_logprob": [True, False]},
    {"text": "<｜deepseek_image｜>a", "image_data": PNG},
]
_RESPONSES = [
    {"input": "Hi", "metadata": {"a": "b"}, "reasoning": {"effort": "none"}, "text": {"format": {"type": "text"}}},
    {"input": _ITEMS, "tools": [{"type": "function", "name": "camera", "parameters": CAMERA, "strict": True}]},
]
_MESSAGES = [
    {"messages": [{"role": "user", "content": "Hi"}], "system": "Be brief."},
    {"messages": _BLOCKS, "tools": [{"name": "camera", "input_schema": CAMERA}], "tool_choice": {"type": "any"}},
]
_ADMINISTRATION = {"rid": "a", "mode": "retract", "model_path": "", "new_version": "2", "abort_all_requests": False}
_ADMINISTRATION |= {"master_address": "", "master_port": 0, "rank_offset": 1, "world_size": 2, "backend": "gloo"}
_ADMINISTRATION |= {"names": ["a"], "dtypes": ["float32"], "shapes": [[1]], "num_steps": 1}


def _short(bodies, **limit):
    return [body | (limit or {"max_tokens": 3}) for body in bodies]


_NATIVE = requests.Prompt, requests.Streaming, bootstrap._Bootstrap
_OPENAI = *_NATIVE, requests.SamplingOptions, fields.RenamedSampling, thinking.ThinkingFields
_ADMIN = [kind for kind in vars(admin_requests).values() if type(kind) is type(msgspec.Struct)]
# By the last part of a path: the structs that read its body, and bodies to start from. Any other gets the last row.
FORMS = {
    "generate": (_NATIVE, _short(_GENERATES, sampling_params={"max_new_tokens": 3})),
    "completions": (
        (*_OPENAI, CompletionRequest),
        _short([{"prompt": "Hi"}, {"prompt": [[5], [6, 7]], "logprobs": 1}]),
    ),
    "chat/completions": ((*_OPENAI, ChatCompletionRequest), _short(_CHATS)),
    "responses": ((*_OPENAI, ResponsesRequest), _short(_RESPONSES)),
    "responses/input_tokens": ((*_OPENAI, ResponsesRequest), _RESPONSES),
    "messages": ((*_OPENAI, MessagesRequest), _short(_MESSAGES)),
    "messages/count_tokens": ((*_OPENAI, MessagesRequest), _MESSAGES),
    "tokenize": ((TokenizeRequest, ChatCompletionRequest), [{"prompt": "Hi"}, {"prompt": ["a", ""]}, *_CHATS]),
    "detokenize": ((DetokenizeRequest,), [{"tokens": [5, 6]}, {"tokens": [[5], []]}]),
    None: (_ADMIN, [_ADMINISTRATION]),
}
GENERATING = ("generate", "completions", "chat/completions", "responses", "messages")


def form_of(path):
    name = path.removeprefix("/v1").removeprefix("/")
    return name if name in FORMS else None


class Bodies:
    """`places` maps each field that names an address or a file to the only texts or ports that it may hold."""

    def __init__(self, seed, places):
        self.random, self._places = random.Random(seed), places
        declared = {
            form: [field for kind in kinds for field in schema.type_info(kind).fields]
            for form, (kinds, _) in FORMS.items()
        }
        self._turns = {form: itertools.cycle(self.random.sample(known, len(known))) for form, known in declared.items()}
        names = {field.name for known in declared.values() for field in known}
        loose = [name for name in names - places.keys() if re.search(r"(^|_)(address|host|port|url|path|dir)$", name)]
        assert not loose, f"{loose} must be confined to places that the test holds"

    def draw(self, path):
        form, pick = form_of(path), self.random.choice
        body = json.loads(json.dumps(pick(FORMS[form][1])))
        is_legal = form in GENERATING and self.random.random() < 0.3
        if is_legal:
            self._push_to_extremes(body, body.get("sampling_params", body))
        for _ in range(0 if is_legal else pick((1, 1, 1, 2, 4))):
            if self.random.random() < 0.3:
                self._damage(body)
            elif form == "generate" and isinstance(body.get("sampling_params"), dict) and self.random.random() < 0.5:
                self._set(body["sampling_params"], pick(schema.type_info(requests.SamplingOptions).fields))
            else:
                self._set(body, next(self._turns[form]))
        if self.random.random() < 0.25:
            body["stream"] = True
        depth = pick((200, 500, 990, 1010, 2000))
        nested = pick(("[" * depth + "]" * depth, '{"items":' * depth + "{}" + "}" * depth))
        text = json.dumps(self._tamed(body)).replace(json.dumps(DEEP), nested).encode()
        if self.random.random() < 0.03:
            cut = self.random.randrange(len(text))
            return pick((text[:cut], text[:cut] + b"\xff" + text[cut:], text.replace(b"Hi", b"\\ud800")))
        return text

    def _push_to_extremes(self, body, sampling):
        """Most bent requests are refused, so these combine values that get to the model."""
        for holder, extremes in ((body, EXTREME_FIELDS), (sampling, EXTREME_SAMPLING)):
            for name in self.random.sample(sorted(extremes), 4):
                holder[name] = copy.deepcopy(self.random.choice(extremes[name]))

    def _set(self, holder, field):
        holder[field.name] = self._value(field.name, field.type, depth=0)

    def _odd(self):
        return copy.deepcopy(self.random.choice(self.random.choice((ODD, ODD, TEXTS, NUMBERS, FRACTIONS))))

    def _value(self, name, kind, depth):
        pick, chance = self.random.choice, self.random.random()
        if chance < 0.08 or depth > 5:
            return self._odd()
        if name in WORDS and chance < 0.6:
            return copy.deepcopy(pick(WORDS[name]))
        match kind:
            case schema.UnionType():
                return self._value(name, pick(kind.types), depth)
            case schema.StructType():
                chosen = [field for field in kind.fields if field.required or self.random.random() < 0.3]
                return {field.name: self._value(field.name, field.type, depth + 1) for field in chosen}
            case schema.ListType() | schema.VarTupleType():
                if kind.max_length and kind.max_length < 4096 and chance > 0.97:
                    return [self._value(name, kind.item_type, 4)] * (kind.max_length + pick((0, 1)))
                return [self._value(name, kind.item_type, depth + 1) for _ in range(pick((0, 1, 1, 2, 3)))]
            case schema.IntType() | schema.FloatType():
                edges = [edge + step for edge in (kind.ge, kind.gt, kind.le, kind.lt) if edge for step in (-1, 0, 1)]
                return pick(pick(([1, 2], edges or [0], NUMBERS if isinstance(kind, schema.IntType) else FRACTIONS)))
            case schema.BoolType():
                return chance < 0.7
            case schema.LiteralType():
                return pick(kind.values)
            case schema.StrType():
                return pick(TEXTS)
        return self._odd()

    def _damage(self, body):
        if places := list(_places_in(body)):
            holder, key = self.random.choice(places)
            value, chance = holder[key], self.random.random()
            if chance < 0.2:
                del holder[key]
            elif chance < 0.3:
                holder[key] = value * 2 if isinstance(value, list) else [value]
            elif chance < 0.6 and isinstance(value, str):
                holder[key] = copy.deepcopy(self.random.choice([*WORDS.get(key, TEXTS), value.upper()]))
            else:
                holder[key] = self._odd()

    def _tamed(self, value, name=None):
        """Aims addresses and paths at the test's own, and keeps legal requests short."""
        if isinstance(value, dict):
            return {key: self._tamed(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self._tamed(item, name) for item in value]
        if (safe := self._places.get(name)) and isinstance(value, type(safe[0])):
            return self.random.choice(safe)
        is_amount = name == "n" or str(name).endswith("_tokens")
        return 3 if is_amount and isinstance(value, int) and 7 < value <= 2048 else value


def _places_in(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places_in(value)

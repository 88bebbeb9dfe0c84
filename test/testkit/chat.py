"""Writing conversations: messages, tools, scripted replies, and the token ids that they should become."""

import base64
import io
import json

import PIL.Image
import tokenizers

from testkit.fixtures import REPOSITORY, TINY_CHECKPOINT

_FIXTURE = json.loads((REPOSITORY / "test" / "fixtures" / "chat" / "cases.json").read_text(encoding="utf-8"))
CASES = {case["id"]: case for case in _FIXTURE["cases"]}
COLOURS = _FIXTURE["images"]  # name -> the data URL of a PNG in that colour

_TOKENIZER_JSON = (TINY_CHECKPOINT / "tokenizer.json").read_text(encoding="utf-8")
FULL = tokenizers.Tokenizer.from_str(_TOKENIZER_JSON)
PLAIN = tokenizers.Tokenizer.from_str(json.dumps(json.loads(_TOKENIZER_JSON) | {"added_tokens": []}))
EOS, END_THINK, IMAGE = map(FULL.token_to_id, ("<｜end▁of▁sentence｜>", "</think>", "<｜deepseek_image｜>"))
D = "｜DSML｜"

CAMERA = {"type": "object", "properties": {"gate": {"type": "string"}}, "required": ["gate"]}


def ids(text):
    """A control token's spelling becomes that token."""
    return FULL.encode(text, add_special_tokens=False).ids


def plain_ids(text):
    return PLAIN.encode(text, add_special_tokens=False).ids


def expected_ids(case):
    prompt, tokens, done = case["expected"]["prompt"], [], 0
    for start, end in case["expected"]["special_ranges"]:
        tokens += [*plain_ids(prompt[done:start]), FULL.token_to_id(prompt[start:end])]
        done = end
    return tokens + plain_ids(prompt[done:])


def parameter(name, value):
    kind, text = ("true", value) if isinstance(value, str) else ("false", json.dumps(value, ensure_ascii=False))
    return f'<{D} parameter name="{name}" string="{kind}">{text}</{D} parameter>\n'


def invoke(name, /, **arguments):
    return f'<{D} invoke name="{name}">\n{"".join(map(parameter, arguments, arguments.values()))}</{D} invoke>\n'


def calls(*invokes):
    return f"\n\n<{D} calls>\n{''.join(invokes)}</{D} calls>"


def say(text):
    """The fields that make the parrot reply with `text` and stop."""
    return {"cache_salt": "say " + " ".join(map(str, [*ids(text), EOS]))}


def user(*parts):
    """A message of texts and data URLs."""
    wrapped = [image(part) if part.startswith("data:") else {"type": "text", "text": part} for part in parts]
    return {"role": "user", "content": wrapped}


def image(url, **fields):
    return {"type": "image_url", "image_url": {"url": url}, **fields}


def tool(name="camera", parameters=CAMERA, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


WEATHER = tool(
    "get_weather",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    description="Get the weather in a city.",
)


def picture(colour, size=(64, 64)):
    return data_url(PIL.Image.new("RGB", size, colour))


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()

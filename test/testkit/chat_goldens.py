"""The goldens that have a chat template or images, and asking for them through chat."""

import base64
import json
import re

from testkit.fixtures import TINY_GOLDEN, Golden, golden_json


def data_url(file):
    return "data:image/png;base64," + base64.b64encode((TINY_GOLDEN / file).read_bytes()).decode()


def chat_goldens(tier):
    """For `chat`, `image1` and `image2`: the golden, the fields that ask /generate for it, and its messages."""
    goldens = {}
    for prompt in golden_json("plain")["prompts"]:
        if "messages" in prompt:
            urls = [data_url(entry["file"]) for entry in prompt.get("images", [])]
            native = {"input_ids": prompt.get("input_ids_unexpanded", prompt["input_ids"]), "image_data": urls}
            messages = json.loads(re.sub(r"\w+\.png", lambda file: data_url(file[0]), json.dumps(prompt["messages"])))
            golden = Golden(prompt["name"], prompt["group"], prompt["input_ids"], **prompt[tier])
            goldens[prompt["name"]] = golden, native, messages
    return goldens


def chat_as_generate(server, messages, request):
    """Asks chat for what the /generate body `request` asks, and returns the reply in /generate's shape."""
    fields = {name: value for name, value in request.items() if name not in ("input_ids", "sampling_params")}
    extras = {"messages": messages, "logprobs": True, "return_meta_info": True, "return_token_ids": True}
    (choice,) = server.post("/v1/chat/completions", fields | request["sampling_params"] | extras)["choices"]
    assert choice["prompt_token_ids"] == request["input_ids"]
    scores = [entry[0] for entry in choice["meta_info"]["output_token_logprobs"]]
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == scores
    return {"output_ids": choice["token_ids"], "meta_info": choice["meta_info"]}

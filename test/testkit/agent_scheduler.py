"""The parrot for clients that cannot pass it a script: it picks each reply by what the prompt ends with.

AGENT_FOLDER names a folder. Its `rules.json` is a list of [pattern, reply], of which the first is used whose pattern is
found after the prompt's last finished turn. A third element slows the reply to that many tokens a second.
Each request and its reply are appended to `requests.jsonl`, as token ids.
"""

import json
import os
import re
import time
from pathlib import Path

from testkit import parrot_scheduler
from testkit.chat import EOS, FULL, ids

REASONING = "Let me see."


class Script:
    """The test's side. Launch the server with `environment`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.environment = {"_SGL_ENGRAM_SCHEDULER": __name__, "AGENT_FOLDER": str(folder)}
        self.begin()

    def begin(self, *rules):
        (self.folder / "rules.json").write_text(json.dumps(rules))
        (self.folder / "requests.jsonl").write_text("")

    def requests(self):
        """Those since `begin`."""
        return [json.loads(line) for line in (self.folder / "requests.jsonl").read_text().splitlines()]

    def latest_prompt(self):
        return decoded(self.requests()[-1]["prompt"])


def decoded(tokens):
    return FULL.decode(tokens, skip_special_tokens=False)


class Agent(parrot_scheduler.Parrot):
    def __init__(self, request, row_width):
        super().__init__(request, row_width)
        folder, prompt = Path(os.environ["AGENT_FOLDER"]), list(request.input_ids)
        latest = decoded(prompt).rpartition(FULL.id_to_token(EOS))[2]
        rules = json.loads((folder / "rules.json").read_text())
        _, reply, *self.rate = next((rule for rule in rules if re.search(rule[0], latest, re.DOTALL)), ("", "Fine."))
        needs_reasoning = latest.endswith("<think>") and "</think>" not in reply
        self.words = [*ids(f"{REASONING}</think>" * needs_reasoning + reply), EOS]
        with (folder / "requests.jsonl").open("a") as log:
            print(json.dumps({"prompt": prompt, "reply": self.words}), file=log)

    def step(self):
        time.sleep(1 / self.rate[0] if self.rate else 0)
        return super().step()


def serve(*arguments):
    parrot_scheduler.serve(*arguments, parrot=Agent)

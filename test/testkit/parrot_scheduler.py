"""A scheduler with no model, for testing the front: each reply repeats its prompt, over and over.

A request's `priority` is how many tokens it gets in a step. A word in its `cache_salt` changes its course after two
steps: "stall" (it gets no more), "fail" (it ends in an error), "crash" (the scheduler gives up) or "freeze" (the
scheduler hangs with the GIL held). The variable PARROT_START makes the start "hang", "fail" or "vanish", or leaves a
"helper" process running. A salt such as "say 5 6 1" gives it those ids to repeat. Loading weights from NAME.pipe
takes until its writer closes it.
"""

import ctypes
import os
import re
import subprocess
import time
from array import array
from pathlib import Path

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.protocol import messages as m

ENVIRONMENT = {"_SGL_ENGRAM_SCHEDULER": __name__}
POOL_TOKENS = 2**20
CACHED_TOKENS = 1


def scores(position, params):
    """The logprob at a position is minus that position. Top ids count up from 10, and all others are a little lower."""
    top_ids = list(range(10, 10 + params.top))
    return m.TokenLogprobs(
        -float(position),
        top_ids,
        [-position - token / 1024 for token in top_ids],
        [-position - token / 1024 for token in params.token_ids],
    )


class Parrot:
    """One request. Every expert in a routing row is the row's position."""

    def __init__(self, request, row_width):
        self.request = request
        self.row_width = row_width
        self.count = self.steps = 0
        script = re.search(r"say((?: \d+)+)", request.cache_salt)
        self.words = list(map(int, script[1].split())) if script else request.input_ids
        self.routed = request.routing_start

    def step(self):
        request, sampling, prompt = self.request, self.request.sampling, self.request.input_ids
        output = m.Output(request.id, cached_tokens=CACHED_TOKENS)
        if self.steps == 0 and request.logprobs and request.logprobs.prompt_start is not None:
            positions = range(request.logprobs.prompt_start + 1, len(prompt))
            output.prompt_logprobs = [scores(position, request.logprobs) for position in positions]
        self.steps += 1
        for _ in range(min(max(request.priority, 1), sampling.max_new_tokens - self.count)):
            output.token_ids.append(self.words[(self.count + sampling.sample_index) % len(self.words)])
            if request.logprobs:
                output.logprobs.append(scores(len(prompt) + self.count, request.logprobs))
            self.count += 1
            if output.token_ids[-1] in sampling.stop_token_ids:
                output.finish = m.Finish("stop")
                break
        if self.count == sampling.max_new_tokens and not output.finish:
            output.finish = m.Finish("length")
        if self.routed is not None:
            rows = range(self.routed, len(prompt) + self.count - 1)
            output.routing = array("i", [row for row in rows for _ in range(self.row_width)]).tobytes()
            self.routed += len(rows)
        return output

    def is_told_to(self, word):
        return self.steps >= 2 and word in self.request.cache_salt


class Scheduler:
    def __init__(self, channel, row_width, grace, parrot):
        self.channel = channel
        self.grace = grace
        self.parrot = parrot
        self.row_width = row_width
        self.running = {}
        self.paused = False
        self.steps = 0

    def turn(self):
        busy = not self.paused and any(not parrot.is_told_to("stall") for parrot in self.running.values())
        for message in self.channel.receive(0.001 if busy else 1):
            self.handle(message)
        self.channel.send(m.Heartbeat())
        if not self.paused and (outputs := self.step()):
            self.steps += 1
            self.channel.send(m.Outputs(outputs))

    def handle(self, message):
        match message:
            case m.Generate():
                self.running[message.id] = self.parrot(message, self.row_width)
            case m.Cancel():
                for key in message.ids:
                    self.running.pop(key, None)
            case m.Control(command=command):
                if isinstance(command, m.Pause | m.Continue):
                    self.paused = isinstance(command, m.Pause)
                if isinstance(command, m.LoadWeights) and command.model_path.endswith(".pipe"):
                    self.channel.send(m.Heartbeat(self.grace))
                    Path(command.model_path).read_bytes()
                error = "Requests are running." if isinstance(command, m.FlushCache) and self.running else None
                self.channel.send(m.ControlReply(message.id, self.load(), error))

    def load(self):
        figures = dict.fromkeys(m.Load.__struct_fields__, 0)
        return m.Load(
            **figures | {"num_running_reqs": len(self.running), "num_steps": self.steps, "paused": self.paused}
        )

    def step(self):
        outputs = []
        for key, parrot in list(self.running.items()):
            if parrot.is_told_to("crash"):
                give_up(self.channel, "The parrot crashed.")
            if parrot.is_told_to("freeze"):
                freeze()
            if parrot.is_told_to("stall"):
                continue
            failing = parrot.is_told_to("fail")
            outputs.append(m.Output(key, finish=m.Finish("error", "The parrot failed.")) if failing else parrot.step())
            if outputs[-1].finish:
                del self.running[key]
        return outputs


def freeze():
    while True:
        ctypes.PyDLL(None).sleep(600)


def give_up(channel, reason):
    channel.send(m.Failed(reason))
    raise SystemExit(1)


def serve(args, channel, _rendezvous, parrot=Parrot):
    match os.environ.get("PARROT_START"):
        case "hang":
            channel.send(m.Starting("Preening"))
            time.sleep(600)
        case "fail":
            give_up(channel, "The parrot cannot start.")
        case "vanish":
            os._exit(7)
        case "helper":
            subprocess.Popen(["sleep", "600"])
    config = ModelConfig.load(args)
    scheduler = Scheduler(channel, config.num_layers * config.experts_per_token, args.weight_update_timeout, parrot)
    channel.send(m.Ready("cpu", args.max_total_tokens or POOL_TOKENS, 256, {"sample": "parrot"}))
    while True:
        scheduler.turn()

"""The real scheduler and runner inside the test's own process, where their insides can be watched."""

from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import torch

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.model_executor.startup import start_runner
from sgl_engram.protocol.messages import Finish, Generate, LogprobParams, Outputs, SamplingParams
from sgl_engram.scheduler.assembly import Assembly
from testkit.fixtures import TINY_CHECKPOINT


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    routing: bytes = b""
    cached_tokens: int = 0
    retractions: int = 0
    finish: Finish | None = None
    steps: list = field(default_factory=list)  # how many tokens each step gave

    def routing_rows(self, *shape):
        return np.frombuffer(self.routing, np.int32).reshape(-1, *shape)


class Replies(dict):
    """Stands in for the front: gathers outputs by request id."""

    control = None  # the latest reply to a command

    def expect(self, number):
        return self.setdefault(number, Reply())

    def __call__(self, message):
        if not isinstance(message, Outputs):
            self.control = message
            return
        for output in message.outputs:
            reply = self[output.id]
            assert reply.finish is None, f"request {output.id} was told more after its end"
            reply.tokens += output.token_ids
            reply.logprobs += [row.logprob for row in output.logprobs]
            reply.prompt_logprobs += [row.logprob for row in output.prompt_logprobs]
            reply.steps += [len(output.token_ids)] * bool(output.token_ids)
            reply.routing += output.routing
            reply.cached_tokens, reply.retractions, reply.finish = (
                output.cached_tokens,
                output.retractions,
                output.finish,
            )


class InProcess:
    def __init__(self, model=TINY_CHECKPOINT, wrap_ops=None, **flags):
        flags = {"max_total_tokens": 4096, "max_running_requests": 4} | flags
        self.args = ServerArgs(model_path=str(model), **flags)
        self.config = ModelConfig.load(self.args)
        self.runner, self.plan = start_runner(self.args, self.config, wrap_ops)
        self.replies = Replies()
        self.assembly = Assembly(self.args, self.config, self.plan, self.runner)
        self.loop = self.assembly.event_loop(self.replies)
        self._sent = 0

    def submit(self, ids, max_new_tokens, prompt_start=None, routing_start=None, images=(), guidance=None, **sampling):
        """Queue a request, greedy unless told otherwise, and return its reply, which steps fill in."""
        self._sent += 1
        params = SamplingParams(max_new_tokens, **{"temperature": 0.0} | sampling)
        asked = LogprobParams(prompt_start), routing_start
        guide = guidance and self.assembly.guides(guidance, params.stop_token_ids)
        self.scheduler.handle(Generate(self._sent, list(ids), params, *asked, images=list(images)), guide)
        return self.replies.expect(self._sent)

    @property
    def scheduler(self):
        return self.loop.scheduler

    def step(self):
        self.loop.step()

    def drain(self):
        self.loop.drain()

    def generate(self, *args, **kwargs):
        reply = self.submit(*args, **kwargs)
        self.drain()
        return reply

    def poison_free_memory(self):
        """Fill every page and ring that no request or cached prefix holds with NaN."""
        pools, memory = self.runner.pools, self.scheduler._kv_cache
        for paged in pools.paged.values():
            paged.pool[memory.device.free.tolist()] = _not_a_number(paged.pool)
        for ring in pools.rings.values():
            ring[:, [*memory._free_slots, pools.padding_slot]] = _not_a_number(ring)


def with_slow_link():
    """A server started within it sizes its steps as if copying its few small experts took long."""
    return mock.patch("sgl_engram.scheduler.prefill_budget._ROW_SECONDS", 1e-12)


def _not_a_number(records):
    return 0xFF if records.dtype == torch.uint8 else torch.nan

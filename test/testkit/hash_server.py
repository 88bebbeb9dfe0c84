"""The real scheduler, pools and cache around the model of hashes."""

import torch

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.distributed.groups import Parallel
from sgl_engram.mem_cache.kv_cache_manager import KVCacheManager
from sgl_engram.mem_cache.routing_pool import RoutingPool
from sgl_engram.mem_cache.state_pools import PoolSizes, StatePools
from sgl_engram.protocol.messages import Control, Generate, LogprobParams, SamplingParams
from sgl_engram.scheduler.event_loop import EventLoop
from sgl_engram.scheduler.prefill_budget import StepLimits
from sgl_engram.scheduler.ranks import Ranks
from sgl_engram.scheduler.scheduler import Scheduler
from sgl_engram.speculative.policy import VerifyPolicy
from testkit import hash_model
from testkit.in_process import Replies
from testkit.slow_copies import SlowCopies


class HashServer:
    def __init__(
        self,
        page_size=4,
        pages=64,
        slots=4,
        windows=4,
        chunk=64,
        drafts=0,
        overlap=0,
        context=1000,
        host=None,
        host_options=None,
        ranks=None,
        **flags,
    ):
        pools = StatePools(
            hash_model.state(drafts, overlap), PoolSizes(page_size, pages, slots, windows, context), torch.device("cpu")
        )
        args = ServerArgs(model_path="hashes", **flags)
        routing = RoutingPool(pages + (host.pages if host else 0), page_size, hash_model.LAYERS, 1)
        self.copies = SlowCopies(pools, host, **host_options or {}) if host else None
        self.memory = KVCacheManager(pools, routing, not args.disable_radix_cache, self.copies)
        self.runner, self.replies = hash_model.HashRunner(pools), Replies()
        if self.copies:
            self.copies.watch(self.runner)
        policy = VerifyPolicy(drafts, 3, None) if drafts else None
        self.scheduler = Scheduler(args, pools.spec.cone, StepLimits.of(args, chunk), self.memory, policy, self.replies)
        self.loop = EventLoop(self.scheduler, self.runner, ranks or Ranks(Parallel(), hash_model.LAYERS + 1))
        self.step = self.loop.step

    def submit(
        self,
        prompt,
        max_new_tokens,
        stop=(),
        prompt_start=None,
        routing_start=None,
        salt="",
        priority=0,
        top=0,
        **fields,
    ):
        number = len(self.replies)
        sampling, logprobs = SamplingParams(max_new_tokens, stop_token_ids=stop), LogprobParams(prompt_start, top)
        self.scheduler.handle(Generate(number, prompt, sampling, logprobs, routing_start, salt, priority, **fields))
        return self.replies.expect(number)

    def command(self, command):
        self.scheduler.handle(Control(0, command))
        return self.replies.control

    def drain(self):
        for _ in range(5000):
            if not self.scheduler.busy:
                return
            self.step()
        raise AssertionError("the scheduler does not come to rest")


def prompt(first, length=25):
    return [first] + [position * position % 7 % 4 for position in range(1, length)]


def admissions(server):
    return list(dict.fromkeys(span.req.id for batch in server.runner.launched for span in batch.spans))

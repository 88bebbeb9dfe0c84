"""The requests that a server on a GPU runs before it takes any."""

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.model_executor.layer_by_layer import STAGED_ROWS
from sgl_engram.model_executor.memory_plan import MemoryPlan
from sgl_engram.protocol.messages import Generate, LogprobParams, SamplingParams
from sgl_engram.protocol.token_ids import TokenIds
from sgl_engram.scheduler.event_loop import EventLoop

_WARM_UP_TOKENS, _MAX_WARM_UP_ROWS = 3, 16384
_WARM_UP_ROWS = (1, 40, 300, 1100)  # one prompt for each range of row counts that kernels tell apart


def warm_up(loop: EventLoop, config: ModelConfig, plan: MemoryPlan) -> None:
    """Run a few requests, so that no user's request waits for a kernel to compile or finds memory short."""
    room = plan.sizes.longest_sequence - _WARM_UP_TOKENS
    # Cached experts are copied as they are needed, so there a prompt repeats one token and is not staged.
    longest, stride = (STAGED_ROWS, 0) if plan.experts else (_MAX_WARM_UP_ROWS, 7)
    for index, rows in enumerate([*_WARM_UP_ROWS, min(plan.chunk, longest)]):
        ids = TokenIds.of([(index + stride * position) % config.vocab_size for position in range(min(rows, room))])
        sampling = SamplingParams(_WARM_UP_TOKENS, top_p=0.9 if index % 2 else 1, frequency_penalty=0.1)
        if ids:
            loop.scheduler.handle(Generate(index, ids, sampling, LogprobParams(max(len(ids) - 3, 0), top=1)))
        loop.drain()

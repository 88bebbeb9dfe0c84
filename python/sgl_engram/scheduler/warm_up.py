"""The requests that a server on a GPU runs before it takes any."""

from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.vision import VisionConfig
from sgl_engram.model_executor.layer_by_layer import STAGED_ROWS
from sgl_engram.model_executor.memory_plan import MemoryPlan
from sgl_engram.multimodal.canvas import canvas_size
from sgl_engram.protocol.messages import Generate, Image, LogprobParams, SamplingParams
from sgl_engram.protocol.token_ids import TokenIds
from sgl_engram.scheduler.event_loop import EventLoop

_WARM_UP_TOKENS, _MAX_WARM_UP_ROWS = 3, 16384
_WARM_UP_ROWS = (1, 40, 300, 1100)  # one prompt for each range of row counts that kernels tell apart
_WARM_UP_IMAGES = ((1, 1), (1000, 1000), (1920, 1080))  # cuBLAS loads other kernels for other sizes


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
    for image in [_blank_image(config.vision, *size) for size in _WARM_UP_IMAGES] if config.vision and room > 0 else []:
        loop.scheduler.handle(Generate(0, TokenIds.of([0]), SamplingParams(1), images=[image]))
        loop.drain()


def _blank_image(config: VisionConfig, width: int, height: int) -> Image:
    """It is encoded whole, but only its first row enters the prompt."""
    width, height = canvas_size(width, height, config)
    digest = f"{width}x{height}".encode().ljust(32)
    return Image(0, 1, digest, height, width, bytes(3 * width * height))

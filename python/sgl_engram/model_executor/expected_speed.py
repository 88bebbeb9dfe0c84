"""What a placement of tables and experts is expected to cost. These are estimates, for choosing and for the log."""

from dataclasses import dataclass

import numpy as np

from sgl_engram.configs.expert_placement import ExpertPlacement
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.table_placement import Placement
from sgl_engram.model_loader.loader import WeightBytes

# LRU's miss rate, by the share of the experts that it holds. From 1,000 to 8,000 of 15,360 these are the figures
# published for V4.1-Flash, and the others are those of benchmark/expert_routes.py, which is fitted to them.
_HELD = np.array([0, 384, 600, 1000, 2000, 3000, 4000, 6000, 8000, 10000, 12000, 15360]) / 15360
_MISSED = [1, 0.64, 0.52, 0.415, 0.277, 0.195, 0.145, 0.083, 0.046, 0.025, 0.01, 0]

_MEMORY_RATE = 2.9e12  # bytes a second at which a decode step reads its weights on an H100
_LAYER_SECONDS = 100e-6  # below which a layer is bound by the latency of its kernels
# What a decode step waits for its rows. Most lookups in a file miss the page cache.
_TABLE_SECONDS: dict[Placement | None, float] = {None: 0, "gpu": 0, "shared": 2e-5, "per_rank": 5e-5, "file": 5e-4}


@dataclass(frozen=True)
class Speed:
    step_seconds: float = 0  # of one stream's token, if it misses nothing
    experts: float = 0  # that a token uses on each rank, of those that can be cached
    misses: float = 0  # among them
    miss_seconds: float = 0  # the mean for one of them
    absent: int = 0  # experts that have no slot

    @property
    def token_seconds(self) -> float:
        return self.step_seconds + self.copy_seconds(1)

    def copy_seconds(self, rows: int) -> float:
        """For a step of that many rows. Each brings its own misses, but an expert is copied once."""
        if not self.absent:
            return 0
        return self.absent * (1 - (1 - min(self.misses / self.absent, 1)) ** rows) * self.miss_seconds


def expect_speed(
    config: ModelConfig, weights: WeightBytes, ep_size: int, tables: Placement | None, experts: ExpertPlacement | None
) -> Speed:
    sizes = weights.experts
    used = config.num_layers * config.experts_per_token / ep_size if sizes.count else 0
    read = weights.resident - (sizes.count - used) * sizes.slot_bytes
    step = max(read / _MEMORY_RATE, config.num_layers * _LAYER_SECONDS) + _TABLE_SECONDS[tables]
    if experts is None or experts.gpu_experts == sizes.count:
        return Speed(step, used)
    missed = _miss_rate(experts.gpu_experts / sizes.count)
    from_disk = _miss_rate(1 - experts.on_disk / sizes.count) / missed
    each = from_disk * experts.disk_seconds + (1 - from_disk) * experts.host_seconds
    return Speed(step, used, used * missed, each, sizes.count - experts.gpu_experts)


def _miss_rate(held: float) -> float:
    return float(np.interp(held, _HELD, _MISSED))

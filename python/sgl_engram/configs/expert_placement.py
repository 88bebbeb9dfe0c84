"""Where the routed experts live: what `--expert-config` asks for, and what the memory plan makes of that."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from sgl_engram.configs.errors import StartupError

# Bytes a second, unless they are measured or given: PCIe 5.0 x16, and a cloud machine's NVMe drive.
LINK_RATE, DISK_RATE = 50e9, 2e9
_READ_AT_ONCE = 32  # experts; a graph has nodes for as many rounds of so many as its rows could need


class ExpertConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The counts are each rank's, over all layers. None leaves one to the plan."""

    placement: Literal["auto", "gpu", "cpu", "disk"] = "auto"
    gpu_experts: Annotated[int, Meta(ge=1)] | None = None
    host_experts: Annotated[int, Meta(ge=0)] | None = None


def parse_expert_config(text: str | None) -> ExpertConfig:
    try:
        return msgspec.json.decode((text or "{}").lower(), type=ExpertConfig)
    except msgspec.DecodeError as error:
        raise StartupError(
            f"--expert-config: {error}. Its form is "
            '{"placement": "auto|gpu|cpu|disk", "gpu_experts": N, "host_experts": N}, and each key is optional.'
        ) from None


@dataclass(frozen=True)
class ExpertSizes:
    """A rank's experts that can be cached. Under tensor parallelism, each is the rank's slice of one."""

    count: int = 0  # over all layers
    per_layer: int = 0  # in the layer that has the most
    slot_bytes: int = 0  # of one, in its kernel's layout
    stored_bytes: int = 0  # of one, as the checkpoint has it
    lent_bytes: int = 0  # of a slot that is lent: its first matrix's codes, since only those adjoin the next slot's

    @property
    def min_slots(self) -> int:
        """A step may route to every expert of a layer."""
        return self.per_layer


@dataclass(frozen=True)
class ExpertPlacement:
    """A cache of experts on each rank's device. All ranks have the same. Resident experts have none."""

    sizes: ExpertSizes
    gpu_experts: int  # slots
    host_experts: int  # if these are not all, they are others than the slots', and the rest is read from the checkpoint
    link_rate: float = LINK_RATE
    disk_rate: float = DISK_RATE  # this rank's share
    host_buffers: int | None = None  # for benchmarks of models too large for the host: so many, which all experts share

    @property
    def host_records(self) -> int:
        return self.host_buffers or min(self.host_experts, self.sizes.count)

    @property
    def read_buffers(self) -> int:
        """For experts on their way from the checkpoint: one round is read while the one before goes to the device."""
        return 2 * min(_READ_AT_ONCE, self.sizes.per_layer) if self.host_experts < self.sizes.count else 0

    def lendable_bytes(self, staged_layers: int) -> int:
        """Of the slots' memory, while so many layers are staged."""
        return max(self.gpu_experts - staged_layers * self.sizes.per_layer, 0) * self.sizes.lent_bytes

    @property
    def gpu_bytes(self) -> int:
        return self.gpu_experts * self.sizes.slot_bytes

    @property
    def host_bytes(self) -> int:
        return self.host_records * self.sizes.slot_bytes + self.read_buffers * self.sizes.stored_bytes

    @property
    def on_disk(self) -> int:
        """How many neither memory holds."""
        return max(self.sizes.count - self.gpu_experts - self.host_experts, 0)

    @property
    def host_seconds(self) -> float:
        """To copy one expert from host memory into a slot, and the one that it evicts back if the host lacks that."""
        return (1 + self._write_back_share) * self.sizes.slot_bytes / self.link_rate

    @property
    def _write_back_share(self) -> float:
        """Of evictions. Spare records go to the experts that are soon evicted again, so a few save most of them.

        The curve is fitted to the routes of benchmark/expert_routes.py.
        """
        if not 0 < self.host_experts < self.sizes.count:
            return 0
        spare = max(self.gpu_experts + self.host_experts - self.sizes.count, 0)
        return 1 / (1 + 20 * spare / self.gpu_experts)

    @property
    def disk_seconds(self) -> float:
        """To read one from the checkpoint, and copy it."""
        return self.sizes.stored_bytes / self.disk_rate + self.host_seconds

    def step_seconds(self, routes: int) -> float:
        """The longest that a step waits for its misses, given its rows' picks in all layers."""
        return min(routes * (self.disk_seconds if self.on_disk else self.host_seconds), self.sweep_seconds)

    @property
    def sweep_seconds(self) -> float:
        """To copy every expert that has no slot, as a long prompt does. Its copies leave the host's experts alone."""
        copies = (self.sizes.count - self.gpu_experts) * self.sizes.slot_bytes / self.link_rate
        return copies + self.on_disk * self.sizes.stored_bytes / self.disk_rate

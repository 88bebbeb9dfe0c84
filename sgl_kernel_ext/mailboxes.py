"""The memory through which the GPUs of one machine sum small tensors without a collective library.

Each rank has a mailbox, int64 [2, ranks, packets, WORDS], that all can write to. In a call, a block of threads takes
one packet of the tensor, writes it to every mailbox, waits for all ranks' packets in its own, and adds them in order.

- A word holds two bfloat16 values and the number of the call, counted for each packet. It is written and read as one
  atomic access, so whoever sees the number has the values. No fence is needed, and nothing is ever cleared.
- Calls take the mailbox's halves in turn. A rank can be one call ahead of another, but not two: to finish call n + 1 it
  needs the other's packet, which that sends only once its call n has ended. So no word is overwritten unread.
- The counts live on the GPU, so a graph can replay a call. All ranks must make the same calls, each one after another.
- A wait that reaches the deadline gives NaN and tells the host. Later calls then wait for nobody.

`portable/peer_sum.py` and `hopper/csrc/mailboxes.cuh` both keep to this, and may take turns on the same mailboxes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

MAX_RANKS = 8
WORDS = 512
PACKET = 2 * WORDS  # values
# The places in `Mailboxes.state`, as in the struct of mailboxes.cuh.
TIMEOUT_NS, REPORT, RANK, RANKS, PACKETS, OWN, ADDRESSES = range(7)
CALLS = ADDRESSES + MAX_RANKS


def mailbox_shape(ranks: int, values: int) -> tuple[int, ...]:
    """For tensors of up to this many values."""
    return 2, ranks, -(-values // PACKET), WORDS


class Mailboxes:
    """One rank's view. `boxes` are all ranks' mailboxes, which must hold zeros before any rank's first call."""

    def __init__(self, boxes: Sequence[Tensor], rank: int, timeout: float) -> None:
        self._boxes, self.ranks, packets = boxes, len(boxes), boxes[rank].shape[2]
        self.capacity = packets * PACKET
        self._report = torch.zeros(1, dtype=torch.int32, pin_memory=True)  # 1 + the rank that was waited for in vain
        addresses = [box.data_ptr() for box in boxes]
        fields = [0, self._report.data_ptr(), rank, self.ranks, packets, addresses[rank], *addresses]
        self.state = torch.tensor(fields + [0] * (CALLS + packets - len(fields)), device=boxes[rank].device)
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float) -> None:
        """For the calls that are queued from now on, captured ones too."""
        self.timeout = seconds
        self.state[TIMEOUT_NS] = min(round(seconds * 1e9), 2**62)

    def missing_rank(self) -> int | None:
        """One that a finished call gave up on. Asking does not wait for the GPU."""
        return report - 1 if (report := int(self._report)) else None

    def check_fits(self, tensor: Tensor) -> None:
        if tensor.dtype != torch.bfloat16 or tensor.numel() > self.capacity:
            raise ValueError(f"The mailboxes hold {self.capacity} bfloat16 values, not {tensor.dtype} {tensor.shape}.")

    def reduce_scatter(self, parts: Tensor) -> Tensor:
        """bfloat16 [ranks, ...] -> [...]: rank i gets the sum of every rank's `parts[i]`."""
        from sgl_kernel_ext.portable.peer_sum import peer_sum  # it needs Triton

        self.check_fits(parts[0])
        return peer_sum(self.state, parts)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self.reduce_scatter(tensor.expand(self.ranks, *tensor.shape))
